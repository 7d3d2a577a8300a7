"""NeMo-Aligner's name for `nemo-aligner distill`."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("distill", __file__, "conf/gpt_knowledge_distillation"))
