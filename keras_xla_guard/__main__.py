"""`python -m keras_xla_guard`."""

import sys

from keras_xla_guard._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
