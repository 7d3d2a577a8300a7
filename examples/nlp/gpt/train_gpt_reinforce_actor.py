"""NeMo-Aligner's name for `nemo-aligner reinforce`. Given no reward, it looks for servers on the local ports."""

import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["reinforce", "remote.default_ports=true", *sys.argv[1:]]))
