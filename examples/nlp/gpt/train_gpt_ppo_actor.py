"""NeMo-Aligner's name for `nemo-aligner ppo`. Given no reward, it looks for servers on the local ports."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("ppo", __file__, "conf/gpt_ppo_actor", "remote.default_ports=true"))
