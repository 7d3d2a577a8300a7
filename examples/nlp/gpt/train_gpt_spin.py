"""NeMo-Aligner's name for `nemo-aligner spin`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("spin", __file__, "conf/gpt_spin"))
