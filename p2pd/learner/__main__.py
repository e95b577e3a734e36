"""`python -m p2pd.learner --home DIR`: the built-in learner, as the daemon starts it."""

from p2pd.learner.builtin.process import main

if __name__ == "__main__":
    main()
