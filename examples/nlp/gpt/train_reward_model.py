"""NeMo-Aligner's name for `nemo-aligner rm`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("rm", __file__, "conf/training_rm"))
