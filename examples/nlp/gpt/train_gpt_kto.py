"""NeMo-Aligner's name for `nemo-aligner kto`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("kto", __file__, "conf/gpt_kto"))
