"""How long a SteerLM model's answers are at each verbosity. Usage: verbosity.py MODEL PROMPTS"""

import statistics
import sys

from nemo_aligner import generate

if __name__ == "__main__":
    model, prompts = sys.argv[1:]
    for verbosity in (0, 2, 4):
        label = f"verbosity:{verbosity}"
        keys = {"model.inference.attributes": label, "model.inference.length_params.max_length": 96}
        lines = generate(model, prompts, overrides=keys | {"model.inference.sampling_params.temperature": 0.7})
        lengths = [len(line["token_ids"]) for line in lines]
        error = statistics.stdev(lengths) / len(lengths) ** 0.5
        print(f"verbosity {verbosity}: {statistics.fmean(lengths):.0f} ± {error:.0f} tokens")
        for line in lines[:3]:
            print(f"    {line['response']!r}")
