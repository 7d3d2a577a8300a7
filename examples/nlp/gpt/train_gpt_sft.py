"""NeMo-Aligner's name for `nemo-aligner sft`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("sft", __file__, "conf/gpt_sft"))
