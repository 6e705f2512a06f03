"""`python -m jaxattn`."""

import sys

from jaxattn.cli import main

if __name__ == "__main__":
    sys.exit(main())
