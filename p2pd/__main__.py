from p2pd.cli.main import main

main()
