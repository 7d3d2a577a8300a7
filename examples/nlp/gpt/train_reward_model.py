"""NeMo-Aligner's name for `nemo-aligner rm`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["rm", *sys.argv[1:]]))
