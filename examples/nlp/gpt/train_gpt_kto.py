"""NeMo-Aligner's name for `nemo-aligner kto`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["kto", *sys.argv[1:]]))
