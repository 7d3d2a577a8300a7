"""NeMo-Aligner's name for `nemo-aligner reinforce`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["reinforce", *sys.argv[1:]]))
