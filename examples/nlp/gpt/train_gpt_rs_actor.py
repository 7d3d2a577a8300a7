"""NeMo-Aligner's name for `nemo-aligner rs`."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["rs", *sys.argv[1:]]))
