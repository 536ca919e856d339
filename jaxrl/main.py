"""`python -m jaxrl.main --config=configs/dapo.py` is `jaxrl train`."""

import sys

from jaxrl import cli

if __name__ == "__main__":
    sys.argv.insert(1, "train")
    sys.exit(cli.main())
