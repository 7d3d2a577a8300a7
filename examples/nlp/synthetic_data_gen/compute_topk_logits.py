"""NeMo-Aligner's name for `nemo-aligner topk`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["topk", *sys.argv[1:]]))
