"""`python -m jaxguard` is the `jaxguard` command."""

import sys

from jaxguard.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
