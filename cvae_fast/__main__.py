from cvae_fast.cli import main

main()
