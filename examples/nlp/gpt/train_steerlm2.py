"""NeMo-Aligner's name for `nemo-aligner steerlm2`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("steerlm2", __file__, "conf/gpt_sft"))
