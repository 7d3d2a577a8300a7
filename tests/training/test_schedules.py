"""Transformers' learning-rate schedules, against Transformers."""

import pytest
import torch
import transformers

from nemo_aligner import InputError, SFTTrainer
from nemo_aligner.engine.schedule import Schedule
from nemo_aligner.engine.settings import OptimizerSettings
from tests.helpers import runs, tiny


def transformers_rates(name, updates, warmup, **options):
    """The rate that each update of `transformers.Trainer` uses. A `warmup` below 1 is a ratio there."""
    steps = transformers.TrainingArguments(warmup_steps=warmup, use_cpu=True).get_warmup_steps(updates)
    optimizer, rates = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1e-3), []
    scheduler = transformers.get_scheduler(name, optimizer, steps, updates, options)
    for _ in range(updates):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(rates, rel=1e-6)


def our_rates(updates, **sched):
    schedule = Schedule(OptimizerSettings(lr=1e-3, sched=sched), updates)
    return [schedule.rate(update) for update in range(1, updates + 1)]


@pytest.mark.parametrize("name", ["linear", "cosine", "constant_with_warmup"])
@pytest.mark.parametrize("keys", [{}, {"warmup_steps": 3}, {"warmup_steps": 40}, {"warmup_ratio": 0.07}])
def test_the_rates_are_transformers(name, keys):
    for updates in (1, 3, 23, 100):
        assert our_rates(updates, name=name, **keys) == transformers_rates(name, updates, sum(keys.values()))


def test_a_linear_decay_ends_at_min_lr():
    expected = transformers_rates("polynomial", 9, 2, lr_end=2e-4, power=1.0)
    assert our_rates(9, name="linear", warmup_steps=2, min_lr=2e-4) == expected


def test_a_ratio_warms_up_the_default_schedule_too():
    assert our_rates(30, warmup_ratio=0.21) == our_rates(30, warmup_steps=7) != our_rates(30)


@pytest.mark.parametrize("engine", ["torch", pytest.param("megatron", marks=pytest.mark.slow)])
def test_a_run_follows_the_schedule(llama, tmp_path, engine):
    keys = {"model.optim.lr": 1e-3, "model.optim.sched": {"name": "linear", "warmup_ratio": 0.3}}
    keys |= {"model.engine": engine, "trainer.max_steps": 4, "trainer.sft.save_interval": 0}
    assert runs.series(runs.train("sft", llama, tmp_path / "4", keys).out, "train/lr") == transformers_rates(
        "linear", 4, 0.3
    )
    one = runs.train("sft", llama, tmp_path / "1", keys, {"trainer.max_steps": 1})  # its only rate is 0
    torch.testing.assert_close(runs.weights(one.model), runs.weights(llama), rtol=0, atol=0)


def test_keys_that_do_nothing_are_pointed_out(llama, warnings_):
    sched = {"name": "constant_with_warmup", "warmup_ratio": 0.1, "warmup_steps": 5, "min_lr": 0}
    SFTTrainer(llama, tiny.chat_rows(1), overrides={"model.optim.sched": sched})
    assert warnings_[0].endswith("no effect here: model.optim.sched.min_lr, model.optim.sched.warmup_steps")
    with pytest.raises(InputError, match=r"model\.optim\.sched\.warmup_ratio"):
        SFTTrainer(llama, tiny.chat_rows(1), overrides={"model.optim.sched.warmup_ratio": 10})
