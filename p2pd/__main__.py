from p2pd.core.startup import importing

with importing():
    from p2pd.cli.main import main

if __name__ == "__main__":
    main()
