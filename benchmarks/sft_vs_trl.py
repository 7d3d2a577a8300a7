"""SFT on the same rows, tokens, precision, optimiser and cores: nemo_aligner against TRL at each of its settings.

Each run is a fresh process. One epoch's steps are timed; loading, tokenising and saving are not. The
contenders take turns, and each is given its fastest round.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BATCH, MAX_LENGTH, LEARNING_RATE = 16, 1024, 1e-5

TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "micro-batch 1": {"per_device_train_batch_size": 1},
    "micro-batch 2, grouped by length": {
        "per_device_train_batch_size": 2,
        "train_sampling_strategy": "group_by_length",
    },
    "micro-batch 4, grouped by length": {
        "per_device_train_batch_size": 4,
        "train_sampling_strategy": "group_by_length",
    },
    "micro-batch 2, padding-free": {"per_device_train_batch_size": 2, "padding_free": True, "max_length": None},
    "micro-batch 4, padding-free": {"per_device_train_batch_size": 4, "padding_free": True, "max_length": None},
}


def read_rows(options: argparse.Namespace) -> list[dict[str, Any]]:
    """The first rows that fit, in TRL's prompt/completion layout, which both sides read."""
    from transformers import AutoTokenizer

    tokenizer, rows = AutoTokenizer.from_pretrained(options.model), []
    for line in options.data.read_text(encoding="utf-8").splitlines():
        row = json.loads(line)
        prompt = [{"role": "user", "content": "\n\n".join(filter(None, [row["instruction"], row["context"]]))}]
        completion = [{"role": "assistant", "content": row["response"]}]
        if len(tokenizer.apply_chat_template(prompt + completion, return_dict=False)) <= MAX_LENGTH:
            rows.append({"prompt": prompt, "completion": completion})
    return rows[: BATCH * options.steps]


def run_ours(options: argparse.Namespace, out: str) -> tuple[float, float]:
    from nemo_aligner import SFTTrainer

    overrides = ["~model.optim.sched", f"model.optim.lr={LEARNING_RATE}", f"model.global_batch_size={BATCH}"]
    overrides += ["trainer.precision=32", "trainer.sft.save_interval=0"]
    SFTTrainer(options.model, read_rows(options), out=out, overrides=overrides).fit()
    steps = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
    seconds = sum(step["train/step_time"] for step in steps)
    return seconds, sum(step["train/tokens_per_second"] * step["train/step_time"] for step in steps)


def run_trl(options: argparse.Namespace, out: str) -> tuple[float, float]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    times = []

    class Clock(TrainerCallback):
        def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter())

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter())

    setting = {"max_length": MAX_LENGTH, **TRL_SETTINGS[options.run]}
    config = SFTConfig(
        out,
        model_init_kwargs={"dtype": torch.float32},
        gradient_accumulation_steps=BATCH // setting["per_device_train_batch_size"],
        num_train_epochs=1,
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        **setting,
    )
    trainer = SFTTrainer(
        options.model, config, train_dataset=Dataset.from_list(read_rows(options)), callbacks=[Clock()]
    )
    trainer.train()
    tokens = [entry["num_tokens"] for entry in trainer.state.log_history if "loss" in entry]
    return times[-1] - times[0], tokens[-1]


def measure(name: str) -> dict[str, float]:
    child = subprocess.run([sys.executable, *sys.argv, "--run", name], capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{name} failed:\n{child.stderr}")
    result = json.loads(child.stdout.splitlines()[-1])
    print(f"{name}: {result}", file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines with instruction, context and response")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=3, help="timed steps of 16 rows")
    parser.add_argument("--rounds", type=int, default=2, help="later rounds repeat ours and TRL's best setting")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        with tempfile.TemporaryDirectory() as out:
            seconds, tokens = (run_ours if options.run == "ours" else run_trl)(options, out)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(json.dumps({"seconds": seconds, "tokens": tokens, "rate": tokens / seconds, "peak_gb": peak}))
        return

    results = {name: measure(name) for name in ("ours", *TRL_SETTINGS)}
    best = max(TRL_SETTINGS, key=lambda name: results[name]["rate"])
    for name in ("ours", best) * (options.rounds - 1):
        results[name] = max(results[name], measure(name), key=lambda result: result["rate"])
    print("| Run | Tokens | Seconds | Tokens/s | Peak GB |\n|---|--:|--:|--:|--:|")
    for name, result in results.items():
        label = "nemo_aligner" if name == "ours" else f"TRL, {name}"
        print("| {} | {tokens:,.0f} | {seconds:.1f} | {rate:.0f} | {peak_gb:.1f} |".format(label, **result))
    print(
        f"\nnemo_aligner is {results['ours']['rate'] / results[best]['rate']:.2f}x as fast as TRL at its best ({best})"
    )


if __name__ == "__main__":
    main()
