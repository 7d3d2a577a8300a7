"""NeMo-Aligner's name for `nemo-aligner serve reward`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", "reward", *sys.argv[1:]]))
