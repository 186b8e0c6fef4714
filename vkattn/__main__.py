"""`python -m vkattn`."""

from vkattn.cli import main

if __name__ == "__main__":
    main()
