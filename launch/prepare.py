"""The same as `bertjax prepare`, for schedulers that want a script: python launch/prepare.py --flagfile=FILE"""

import sys

from bertjax.cli.main import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
