"""NeMo-Aligner's name for `nemo-aligner serve critic`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("serve critic", __file__, "conf/gpt_ppo_critic"))
