"""`python -m sotjit`."""

import sys

from sotjit.cli import main

if __name__ == "__main__":
    sys.exit(main())
