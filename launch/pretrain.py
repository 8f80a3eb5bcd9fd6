"""The same as `bertjax pretrain`, for schedulers that want a script: python launch/pretrain.py --flagfile=FILE"""

import sys

from bertjax.cli.main import main

if __name__ == "__main__":
    main(["pretrain", *sys.argv[1:]])
