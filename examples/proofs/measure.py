"""Scores text with Transformers, so that a fault in nemo_aligner's own scores cannot pass for learning."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from examples.proofs.trial import START, Row

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_BATCH = 32

Answer = tuple[list[int], list[int]]
"""The token ids of a prompt, and those of a response to it."""


@cache
def _tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(START)


@cache
def _judge() -> Any:
    return pipeline("text-classification", JUDGE, top_k=None, batch_size=_BATCH)


def written(prompt: str, response: str) -> Answer:
    return _tokenizer().encode(prompt), _tokenizer().encode(response)


def sampled(line: Row) -> Answer:
    return _tokenizer().encode(line["prompt"]), line["token_ids"]


def positive(texts: Sequence[str]) -> list[float]:
    """The judge's probability that each text is positive."""
    distinct = sorted(dict.fromkeys(texts), key=len)  # a set's order, and so the rounding, would vary between runs
    scores = [next(each["score"] for each in labels if each["label"] == "POSITIVE") for labels in _judge()(distinct)]
    return list(map(dict(zip(distinct, scores, strict=True)).__getitem__, texts))


@torch.no_grad()
def rewards(model: str, texts: Sequence[str]) -> list[float]:
    network = AutoModelForSequenceClassification.from_pretrained(model)
    return [network(torch.tensor([_tokenizer().encode(text)])).logits.item() for text in texts]


@torch.no_grad()
def distributions(model: str, answers: Sequence[Answer]) -> Iterator[Tensor]:
    """For each answer, the log-probs of the whole vocabulary in the place of each response token."""
    network = AutoModelForCausalLM.from_pretrained(model)
    for first in range(0, len(answers), _BATCH):
        batch = answers[first : first + _BATCH]
        ids = pad_sequence([torch.tensor(prompt + response[:-1]) for prompt, response in batch], batch_first=True)
        states = network.base_model(ids).last_hidden_state
        places = [
            row[len(prompt) - 1 :][: len(response)] for row, (prompt, response) in zip(states, batch, strict=True)
        ]
        yield from network.lm_head(torch.cat(places)).log_softmax(-1).split(list(map(len, places)))


def logprobs(model: str, answers: Sequence[Answer]) -> list[float]:
    """The log-prob of each whole response."""
    pairs = zip(distributions(model, answers), answers, strict=True)
    return [each[range(len(response)), response].sum().item() for each, (_, response) in pairs]


def kl_per_token(first: str, second: str, answers: Sequence[Answer]) -> list[float]:
    """KL(first, second) over the whole vocabulary, averaged over each response's tokens."""
    pairs = zip(distributions(first, answers), distributions(second, answers), strict=True)
    return [(p.exp() * (p - q)).sum(-1).mean().item() for p, q in pairs]
