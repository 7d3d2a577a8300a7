"""The parts of examples/proofs that need no pretrained model: its splits, its statistics and its resuming."""

import os
import signal

import pytest

from examples.proofs import few_experts, report
from examples.proofs.reviews import Reviews
from examples.proofs.trial import Trial
from nemo_aligner import InputError, SFTTrainer
from tests.helpers import runs, tiny


def test_no_prompt_is_on_both_sides_of_the_split(tmp_path):
    lines = [f'Positive\t"Film number {n % 30} is<br />review {n}"' for n in range(50)]
    (path := tmp_path / "reviews.tsv").write_text("\n".join(["Sentiment\tText", *lines]), encoding="utf-8-sig")
    reviews = Reviews.read(path)
    assert len(reviews.held_out) == 10 and reviews.train
    assert not {each.prompt for each in reviews.train} & {each.prompt for each in reviews.held_out}
    path.write_text("Sentiment,Text\nPositive,Fine")
    with pytest.raises(InputError, match="separated by a tab"):
        Reviews.read(path)


def test_no_held_out_answer_is_trained_on():
    trained, held_out = ({row["wanted"] for row in few_experts.rows(400, side, seed=0)} for side in (False, True))
    assert len(held_out) > 60 and not trained & held_out


def test_the_change_is_paired_by_item():
    """The differences are 1, 2 and 3, with a standard deviation of 1."""
    assert report.change([0, 100, -50], [1, 102, -47]) == pytest.approx((2, 3**-0.5))


def test_an_interrupted_run_is_not_taken_for_a_finished_one(llama, tmp_path):
    class Interrupt:
        def on_step(self, step, metrics):
            os.kill(os.getpid(), signal.SIGUSR1)

    def train(*callbacks):
        trial, keys = Trial(1, tmp_path, Reviews([], [])), {"trainer.max_steps": 3}
        return trial.train("run", SFTTrainer, str(llama), tiny.chat_rows(4), keys, callbacks=callbacks)

    with pytest.raises(SystemExit, match="SIGUSR1"):
        train(Interrupt())
    assert train() == train(Interrupt())
    assert runs.series(tmp_path / "run", "step") == [1, 2, 3]
