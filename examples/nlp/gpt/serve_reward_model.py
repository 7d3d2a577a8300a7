"""NeMo-Aligner's name for `nemo-aligner serve reward`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("serve reward", __file__, "conf/inference_rm"))
