from heterps.cli import main

main()
