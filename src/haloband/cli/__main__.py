from haloband.cli import main

main()
