"""NeMo-Aligner's name for `nemo-aligner topk`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("topk", __file__, "conf/compute_topk_logits"))
