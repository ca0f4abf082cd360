"""Runs the command line, as `python -m ctfast`."""

from ctfast.cli import main

if __name__ == "__main__":
    main()
