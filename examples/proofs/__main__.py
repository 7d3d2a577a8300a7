"""Train each method with its default optimiser settings, and print how far it moved a held-out metric.

Repeating the command resumes, so give a new folder after changing the code or the reviews.
Seeds share no files, so each may run in a process of its own.
"""

import argparse
from pathlib import Path

from examples.proofs import few_experts, imitation, report, sentiment, steering
from examples.proofs.reviews import Reviews
from examples.proofs.trial import Trial
from nemo_aligner.cli.main import exit_status

BY_DEFAULT = sentiment.RECIPES | few_experts.RECIPES | steering.RECIPES | imitation.RECIPES
RECIPES = BY_DEFAULT | sentiment.PPO_ABLATIONS


def main() -> None:
    parser = argparse.ArgumentParser("python -m examples.proofs", description=__doc__)
    parser.add_argument("reviews", type=Path, help="a TSV file of film reviews, with the columns Sentiment and Text")
    parser.add_argument("out", type=Path, help="the folder for the runs and their results")
    parser.add_argument(
        "--only", nargs="+", choices=RECIPES, default=list(BY_DEFAULT), metavar="RECIPE", help="%(choices)s"
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--plot", type=Path, help="draw reward against KL in this file; needs matplotlib")
    options = parser.parse_args()
    reviews = Reviews.read(options.reviews)
    trials = [Trial(seed, options.out / f"seed-{seed}", reviews) for seed in options.seeds]
    results = {name: [trial.result(name, RECIPES[name]) for trial in trials] for name in options.only}
    print(report.table(results))
    if options.plot:
        report.plot(results, options.plot)


if __name__ == "__main__":
    raise SystemExit(exit_status(main))
