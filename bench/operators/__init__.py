"""The operators' benchmark, behind `python -m bench`."""
