from shardsql.cli import main

main()
