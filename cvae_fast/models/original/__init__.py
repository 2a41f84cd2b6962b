"""The authors' network and recipe. `cvae_fast.original` is its public face."""
