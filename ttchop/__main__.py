from ttchop.cli import main

main()
