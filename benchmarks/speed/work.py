"""The rows that both sides are given, and the arithmetic that they need. Nothing here comes from nemo_aligner."""

import json
import zlib
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, takewhile
from operator import eq
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.speed.job import Job

DOLLY, HH, GSM8K = FILES = "dolly.jsonl", "hh-helpful-pairs.jsonl", "gsm8k.jsonl"
LONGEST = 1024
ANSWERS = ("completion", "chosen", "rejected")
Row = dict[str, Any]
Exchange = tuple[list[int], list[int]]
"""A prompt's ids, and an answer's."""


def _says(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text.strip()}]


def _least_shared(pairs: Sequence[Row], count: int) -> int:
    """Where the `count` adjacent pairs start that gain least from computing each prompt once."""

    def share(start: int) -> float:
        some = pairs[start : start + count]
        return sum(len(row["prompt"]) for row in some) / sum(len(row["chosen"] + row["rejected"]) for row in some)

    return min(range(0, len(pairs) - 2 * count, count), key=share)


class Work:
    def __init__(self, job: Job) -> None:
        self.job, self.config = job, AutoConfig.from_pretrained(job.model)
        self.tokenizer = AutoTokenizer.from_pretrained(job.model)
        fitting = (row for row in self._rows() if len(self.ids(row)) + job.new_tokens <= LONGEST)
        short = (row for row in fitting if all(len(p + a) <= LONGEST for p, a in self.exchanges(row)))
        self.rows = list(islice(short, job.rows * job.steps))
        if len(self.rows) < job.rows * job.steps:
            raise SystemExit(f"{job.data} has too few rows for {job.steps} steps of {job.rows} in {job.method}")
        batches = (self.rows[first : first + job.rows] for first in range(0, len(self.rows), job.rows))
        self.steps: list[list[Exchange]] = [
            [each for row in batch for each in self.exchanges(row)] for batch in batches if not job.new_tokens
        ]
        """A method that generates adds its own, with `generated`."""
        self.server_bytes = 0
        """The peak memory of the process that did the work, if that was not this one."""

    def ids(self, row: Row) -> list[int]:
        return self.tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True, return_dict=False)

    def generated(self, prompts: Sequence[list[int]], answers: Sequence[Sequence[int]]) -> None:
        self.steps.append([(prompt, list(answer)) for prompt, answer in zip(prompts, answers, strict=True)])

    def generated_in_full(self) -> None:
        """For a run in which every response has the most tokens allowed."""
        job = self.job
        for first in range(0, len(self.rows), job.rows):
            prompts = [self.ids(row) for row in self.rows[first : first + job.rows]]
            self.generated(prompts, [[-1 - index] * job.new_tokens for index in range(job.rows)])

    def reward(self, prompts: list[Any], completion_ids: list[list[int]], **columns: Any) -> list[float]:
        """It takes no time, and differs within every group, so that no response can be left out of the update."""
        self.generated([self.ids({"prompt": prompt}) for prompt in prompts], completion_ids)
        return [zlib.crc32(str(list(ids)).encode()) / 2**32 for ids in completion_ids]

    def reward_model(self, out: str) -> str:
        """The model with a new scalar head."""
        folder = f"{out}/reward"
        model = AutoModelForSequenceClassification.from_pretrained(self.job.model, num_labels=1)
        model.config.nemo_aligner = {}  # marks it as a reward model, which the critic then starts from
        model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        return folder

    def tokens(self) -> int:
        counts_prompts = not self.job.new_tokens
        return sum(counts_prompts * len(prompt) + len(answer) for step in self.steps for prompt, answer in step)

    def flops(self) -> float:
        """A prefix that a step's sequences share counts once, the head counts on answers, and nothing is recomputed."""
        config, job = self.config, self.job
        rows = keys = targets = 0
        for step in self.steps:
            sequences = sorted((prompt + answer)[:-1] for prompt, answer in step)
            for before, sequence in zip([[], *sequences], sequences, strict=False):
                shared = sum(takewhile(bool, map(eq, before, sequence)))
                rows, keys = rows + len(sequence) - shared, keys + sum(range(shared + 1, len(sequence) + 1))
            targets += sum(len(answer) for _, answer in step)
        width, layers = config.head_dim * config.num_attention_heads, config.num_hidden_layers
        qkv = config.hidden_size * (width + 2 * config.head_dim * config.num_key_value_heads)
        rest = config.hidden_size * (width + 3 * config.intermediate_size)
        body = 2 * (rows * layers * qkv + (rows * (layers - 1) + targets) * rest)
        head, attention = 2 * targets * config.hidden_size * config.vocab_size, 4 * keys * width * layers
        # Passes of a language model without and with gradients, then those of a model with a scalar head.
        forward, trained, scalar_forward, scalar_trained = {
            "generate": (1, 0, 0, 0),
            "rollouts": (1, 0, 0, 0),
            "head": (0, 0, 0, 0),
            "sft": (0, 1, 0, 0),
            "dpo": (1, 1, 0, 0),
            "grpo": (1, 1, 0, 0),
            "ppo": (2, 1, 2, 1),
        }[job.method]
        products = 2 if job.lora else 3
        return (
            (forward + products * trained) * head
            + (forward + scalar_forward + products * (trained + scalar_trained)) * body
            + (forward + scalar_forward + 3 * (trained + scalar_trained)) * attention
        )

    def exchanges(self, row: Row) -> Iterator[Exchange]:
        prompt = self.ids(row)
        for answer in (row[name] for name in ANSWERS if name in row):
            text = answer[0]["content"] + self.tokenizer.eos_token
            yield prompt, self.tokenizer.encode(text, add_special_tokens=False)

    def _read(self, name: str) -> list[Row]:
        return [json.loads(line) for line in Path(self.job.data, name).read_bytes().splitlines() if line.strip()]

    def _rows(self) -> Iterator[Row]:
        job = self.job
        if job.method == "dpo":
            pairs = self._read(HH)
            for row in pairs[_least_shared(pairs, job.rows * job.steps) if job.least_shared else 0 :]:
                answers = {side: _says("assistant", row[side]) for side in ("chosen", "rejected")}
                yield {"prompt": _says("user", row["prompt"]), **answers}
        elif job.prompt_tokens:
            yield from self._long_prompts()
        elif job.method in ("grpo", "ppo"):
            yield from ({"prompt": _says("user", row["question"])} for row in self._read(GSM8K))
        else:
            for row in self._read(DOLLY):
                prompt = {"prompt": _says("user", f"{row['instruction']}\n\n{row['context']}")}
                yield prompt | ({"completion": _says("assistant", row["response"])} if job.method == "sft" else {})

    def _long_prompts(self) -> Iterator[Row]:
        """Worked problems, cut so that they and a question fill the prompt. No two prompts have the same ones."""
        problems = cycle(self._read(GSM8K))
        while True:
            question, examples = f"\n\n{next(problems)['question']}", []
            while len(examples) < self.job.prompt_tokens:
                text = "{question}\n{answer}\n\n".format(**next(problems))
                examples += self.tokenizer.encode(text, add_special_tokens=False)
            room = max(self.job.prompt_tokens - len(self.ids({"prompt": _says("user", f".{question}")})) + 1, 0)
            yield {"prompt": _says("user", self.tokenizer.decode(examples[:room]) + question)}
