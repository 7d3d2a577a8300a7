"""NeMo-Aligner's name for `nemo-aligner spin`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["spin", *sys.argv[1:]]))
