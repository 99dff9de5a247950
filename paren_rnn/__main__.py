"""`python -m paren_rnn`, which installs as `paren-rnn`."""

from paren_rnn.cli.main import main

if __name__ == "__main__":
    main()
