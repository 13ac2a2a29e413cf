"""`python -m fusewright`."""

from fusewright.cli import main

if __name__ == "__main__":
    main()
