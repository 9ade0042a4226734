from ortgdn.cli import main

main()
