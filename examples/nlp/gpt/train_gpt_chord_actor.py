"""`nemo-aligner chord`, as a script beside NeMo-Aligner's."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["chord", "remote.default_ports=true", *sys.argv[1:]]))
