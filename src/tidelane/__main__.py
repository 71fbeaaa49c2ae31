from tidelane.cli.main import main

main()
