"""NeMo-Aligner's name for `nemo-aligner rs`. Given no reward, it looks for servers on the local ports."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("rs", __file__, "conf/gpt_rs_actor", "remote.default_ports=true"))
