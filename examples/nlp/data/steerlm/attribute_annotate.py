"""NeMo-Aligner's name for `nemo-aligner steerlm annotate`, with the attribute model on a reward server."""

import argparse
import sys

from nemo_aligner.cli.main import main
from nemo_aligner.remote.settings import REWARD_PORT, http_url

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input-file", required=True)
    parser.add_argument("--output-file", required=True)
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--port", type=int, default=REWARD_PORT)
    parser.add_argument("--model_name", default="reward_model")
    typed = parser.parse_args()
    model = f"--model={http_url(typed.host, typed.port)}/{typed.model_name}"
    sys.exit(main(["steerlm", "annotate", model, f"--input={typed.input_file}", f"--output={typed.output_file}"]))
