"""NeMo-Aligner's name for `nemo-aligner steerlm regression`."""

import argparse
import sys

from nemo_aligner.cli.main import main

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input-file", required=True)
    parser.add_argument("--output-file", required=True)
    typed = parser.parse_args()
    sys.exit(main(["steerlm", "regression", f"--input={typed.input_file}", f"--output={typed.output_file}"]))
