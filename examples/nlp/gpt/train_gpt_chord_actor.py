"""`nemo-aligner chord`, as a script beside NeMo-Aligner's."""

import sys

from nemo_aligner.cli.scripts import run_command

if __name__ == "__main__":
    sys.exit(run_command("chord", __file__, "conf/gpt_chord_actor", "remote.default_ports=true"))
