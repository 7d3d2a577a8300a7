"""NeMo-Aligner's name for `nemo-aligner reinforce`. Given no reward, it looks for servers on the local ports."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("reinforce", __file__, "conf/gpt_reinforce_actor", "remote.default_ports=true"))
