"""NeMo-Aligner's name for `nemo-aligner serve critic`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["serve", "critic", *sys.argv[1:]]))
