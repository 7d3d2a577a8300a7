"""NeMo-Aligner's name for `nemo-aligner steerlm2`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["steerlm2", *sys.argv[1:]]))
