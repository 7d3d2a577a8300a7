"""Callbacks, early stopping and exporting the best step."""

import os
import signal

import pytest
import torch
import transformers

from nemo_aligner import InputError, SFTTrainer
from nemo_aligner.runs.settings import EarlyStoppingSettings
from nemo_aligner.training.ending import has_stalled
from tests.helpers import jobs, runs, tiny

VAL = tiny.chat_rows(4, seed=1)
KEYS = {"trainer.max_steps": 6, "trainer.sft.val_check_interval": 2, "~model.optim.sched": None, "model.optim.lr": 1e-3}
BEST = {"exp_manager.checkpoint_callback_params.save_best_model": True}
# Four rows are soon learnt by heart, so the validation loss falls and then rises.
OVERFIT = {"trainer.max_steps": 12, "trainer.sft.val_check_interval": 1, "trainer.sft.save_interval": 100}
OVERFIT |= {"model.optim.lr": 3e-2}


class Recorder:
    def __init__(self, *ends_at):
        self.events, self.ends_at, self.losses = [], ends_at, []

    def note(self, *event):
        self.events.append(event)
        return event == self.ends_at

    def on_step(self, step, metrics):
        self.losses.append(metrics.pop("train/loss"))
        return self.note("step", step)

    def on_validation(self, step, metrics):
        assert "val/loss" in metrics
        return self.note("validation", step)

    def on_save(self, step, path):
        assert runs.read_json(path / "state.json")["step"] == step
        return self.note("save", step)


def train(model, out, *overrides, **arguments):
    return runs.train("sft", model, out, KEYS, *overrides, **{"val": VAL, **arguments})


def overfit(model, out, *overrides, **arguments):
    return train(model, out, OVERFIT, *overrides, rows=tiny.chat_rows(4), **arguments)


def patience(count, **keys):
    return {"exp_manager.create_early_stopping_callback": True} | {
        "exp_manager.early_stopping_callback_params": {"patience": count, **keys}
    }


def assert_same_weights(result, other):
    torch.testing.assert_close(runs.weights(result.model), runs.weights(other.model), rtol=0, atol=0)


@pytest.fixture(scope="module")
def three_steps(llama, tmp_path_factory):
    return train(llama, tmp_path_factory.mktemp("three"), {"trainer.max_steps": 3})


@pytest.fixture(scope="module")
def overfitted(llama, tmp_path_factory):
    """A whole run's validation losses, its best step, and a run of just that length."""
    losses = runs.series(overfit(llama, tmp_path_factory.mktemp("whole")).out, "val/loss")
    best = losses.index(min(losses))
    assert 0 < best < 9
    return losses, best, overfit(llama, tmp_path_factory.mktemp("short"), {"trainer.max_steps": best})


@pytest.mark.parametrize("devices", [1, 2])
def test_true_validates_saves_exports_and_ends(llama, tmp_path, three_steps, devices):
    stop, other = Recorder("step", 3), Recorder()
    stop.cannot_be_pickled = (each for each in ())
    result = train(llama, tmp_path, callbacks=[stop, object(), other], devices=devices)
    expected = [("validation", 0), ("step", 1), *((x, n) for n in (2, 3) for x in ("step", "validation", "save"))]
    assert stop.events == other.events == expected
    assert stop.losses == other.losses == runs.series(result.out, "train/loss")
    assert (result.step, result.stopped, result.ended_by) == (3, None, "Recorder.on_step")
    runs.assert_same_run(result.out, three_steps.out, exact=devices == 1)


@pytest.mark.parametrize("event", [("validation", 0), ("step", 1), ("validation", 2), ("save", 2)])
def test_a_run_stays_ended_until_its_callback_lets_it_go_on(llama, tmp_path, three_steps, event):
    first = train(llama, tmp_path, callbacks=[Recorder(*event)])
    assert first.step == event[1] and first.model.exists() and jobs.saved_steps(tmp_path) == [event[1]]
    before = runs.snapshot(tmp_path)
    assert train(llama, tmp_path, callbacks=[Recorder(*event)]) == first and runs.snapshot(tmp_path) == before
    assert_same_weights(train(llama, tmp_path, callbacks=[Recorder("step", 3)]), three_steps)


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_callbacks_own_error_is_raised(llama, tmp_path, devices):
    class Prune:
        def on_step(self, step, metrics):
            return metrics["loss"]

    with pytest.raises(KeyError, match="loss"):
        train(llama, tmp_path, callbacks=[Prune()], devices=devices)
    assert "Prune.on_step raised KeyError" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (Recorder(), "must be a list"),
        ([Recorder], r"write Recorder\(\)"),
        ([print], "objects with any of the methods"),
        ([transformers.EarlyStoppingCallback()], r"EarlyStoppingCallback.on_save must take \(step, path\)"),
    ],
)
def test_what_is_not_a_callback_is_refused(llama, callbacks, message):
    with pytest.raises(InputError, match=message):
        SFTTrainer(llama, VAL, callbacks=callbacks)


def test_a_misspelt_method_is_pointed_out(llama, warnings_):
    SFTTrainer(llama, VAL, callbacks=[type("Stop", (), {"on_validate": print})()])
    assert "Stop.on_validate is never called" in warnings_[0]


@pytest.mark.parametrize(
    ("scores", "stalls"),
    [([1, 0], False), ([1, 0, 1], True), ([1, 0, 2, 0], False), ([1, 1.25, 1.5], True), ([1, 1.4, 1.8], False)],
)
def test_patience_counts_from_the_last_real_improvement(scores, stalls):
    assert has_stalled(scores, EarlyStoppingSettings(patience=2, min_delta=0.5)) == stalls


def test_early_stopping_and_the_best_step_survive_any_interruption(llama, tmp_path, overfitted):
    losses, best, short = overfitted
    keys = patience(3, min_delta=0) | BEST | {"exp_manager.checkpoint_callback_params.save_top_k": 0}

    class Interrupt:
        def on_step(self, step, metrics):
            if step in (best, best + 2):  # before those steps are validated
                os.kill(os.getpid(), signal.SIGUSR1)

    results = [overfit(llama, tmp_path, keys, callbacks=[Interrupt()]) for _ in range(4)]
    ends = [(best, "SIGUSR1"), (best + 2, "SIGUSR1"), (best + 3, None), (best + 3, None)]
    assert [(each.step, each.stopped) for each in results] == ends and results[2] == results[3]
    assert (results[3].ended_by, results[3].best_step) == ("early_stopping", best)
    assert runs.series(tmp_path, "val/loss") == losses[: best + 4]
    assert_same_weights(results[3], short)
    card = (results[3].model / "README.md").read_text()
    assert f"for {best} step" in card and f"`val/loss`: {losses[best]:.4g}" in card

    longer = overfit(llama, tmp_path, keys, patience(4, min_delta=0))  # it goes on from the last step, not the best
    assert longer.step == best + 4 and runs.series(tmp_path, "val/loss") == losses[: best + 5]


def test_a_validation_at_the_time_limit_costs_no_patience(llama, tmp_path):
    keys = patience(1, min_delta=100) | {"exp_manager.max_time_per_run": "00:00:00:00"}
    assert [train(llama, tmp_path, keys).ended_by for _ in range(2)] == [None, "early_stopping"]


def test_a_validation_for_a_checkpoint_costs_no_patience(llama, tmp_path):
    assert train(llama, tmp_path, patience(2, min_delta=100) | {"trainer.sft.save_interval": 1}).step == 4


def test_only_a_boolean_ends_a_run(llama, tmp_path):
    class Copy:
        def on_step(self, step, metrics):
            return "a path" if step < 3 else torch.tensor(True)

    assert train(llama, tmp_path, {}, callbacks=[Copy()]).step == 3


@pytest.mark.slow
@pytest.mark.parametrize("layout", [runs.layout(tp=2), {"model.engine": "megatron"}], ids=["ranks", "megatron"])
def test_the_best_step_is_exported_on_any_layout(llama, tmp_path, overfitted, layout):
    _, best, _ = overfitted
    keys = {"trainer.max_steps": best + 2}
    result = overfit(llama, tmp_path, layout, keys, BEST)
    again = overfit(result.model, tmp_path / "again", {"trainer.max_steps": 0})
    assert (result.step, result.best_step) == (best + 2, best)
    assert again.metrics["val/loss"] == pytest.approx(min(runs.series(tmp_path, "val/loss")), rel=1e-5)


def test_a_finished_run_can_export_its_best_checkpoint_instead(llama, tmp_path, overfitted):
    _, best, short = overfitted
    keys = {"trainer.max_steps": best + 1, "trainer.sft.save_interval": 1}
    overfit(llama, tmp_path, keys)
    assert_same_weights(overfit(llama, tmp_path, keys, BEST), short)
    assert (tmp_path / "earlier" / f"step_{best + 1:08}" / "model").exists()


def test_if_no_step_helps_the_start_model_is_the_best(llama, tmp_path, warnings_):
    result = train(llama, tmp_path, BEST, runs.LORA, {"exp_manager.checkpoint_callback_params.mode": "max"})
    assert result.best_step == 0 and any("no step beat the start model" in each for each in warnings_)
    torch.testing.assert_close(runs.weights(result.model), runs.weights(llama), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "keys"), [("ppo", {}), ("grpo", {"model.grpo.max_staleness": 1})])
def test_an_online_run_ends_early_too(llama, tmp_path, algorithm, keys):
    keys = keys | patience(1, min_delta=100) | BEST | {f"trainer.{algorithm}.val_check_interval": 1}
    result = runs.train(algorithm, llama, tmp_path, keys, val=tiny.prompt_rows(4, seed=1))
    rewards = runs.series(tmp_path, "val/rewards")
    assert (result.step, result.ended_by, result.best_step) == (1, "early_stopping", rewards.index(max(rewards)))


@pytest.mark.parametrize(
    ("keys", "val", "message"),
    [
        (patience(1), None, "create_early_stopping_callback watches val_loss, .* pass --val"),
        (BEST, None, "save_best_model watches val_loss"),
        (BEST | {"trainer.sft.val_check_interval": 0}, VAL, "needs trainer.sft.val_check_interval"),
        (BEST | {"exp_manager.create_checkpoint_callback": False}, VAL, "needs create_checkpoint_callback=true"),
        (patience(1, monitor="val_los"), VAL, "early_stopping_callback_params.monitor=val_los .* 'val_loss'"),
    ],
)
def test_keys_that_could_never_act_are_refused(llama, tmp_path, keys, val, message):
    with pytest.raises(InputError, match=message):
        train(llama, tmp_path, keys, val=val)


def test_nemos_other_early_stopping_keys_are_accepted(llama, warnings_):
    SFTTrainer(llama, VAL, overrides=patience(1, mode="min", verbose=True, strict=False, stopping_threshold=None))
    SFTTrainer(llama, VAL, overrides={"exp_manager.early_stopping_callback_params.patience": 2})
    assert warnings_[-1].endswith("no effect here: exp_manager.early_stopping_callback_params.patience")
