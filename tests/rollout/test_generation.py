"""The sampler against Transformers' `generate` and its logits processors."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TopKLogitsWarper, TopPLogitsWarper

from nemo_aligner import InputError, generate
from nemo_aligner.models.decoder.stage import Decoder
from nemo_aligner.rollout.builtin.choose import draw, keep_likeliest
from nemo_aligner.rollout.builtin.noise import first_states, gumbel_noise
from tests.helpers import runs, tiny

PROMPTS = [row["prompt"] for row in tiny.prompt_rows(7)]


def keys(max_length=16, min_length=1, slots=64, **sampling):
    lengths = {"max_length": max_length, "min_length": min_length}
    return {
        "model.inference": {"sampling_params": sampling, "length_params": lengths, "rollout_micro_batch_size": slots}
    }


@pytest.mark.parametrize("penalty", [1.0, 1.5])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_greedy_matches_transformers(request, family, penalty):
    folder = request.getfixturevalue(family)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    lines = generate(folder, PROMPTS, overrides=keys(90, slots=3, use_greedy=True, repetition_penalty=penalty))
    for prompt, line in zip(PROMPTS, lines, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt)])
        expected = model.generate(ids, max_new_tokens=90, do_sample=False, repetition_penalty=penalty)
        assert line["token_ids"] == expected[0, ids.shape[1] :].tolist()


def test_logprobs_are_tempered_and_taken_before_filters_and_penalties(llama):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)
    prompts = [tokenizer.encode(prompt) for prompt in PROMPTS]
    overrides = keys(slots=2, temperature=0.6, top_k=20, top_p=0.8, repetition_penalty=1.3, end_strings=["a"])
    for prompt, line in zip(prompts, generate(llama, prompts, overrides=overrides), strict=True):
        expected = runs.transformers_logprobs(model, prompt + line["token_ids"], 0.6)[len(prompt) - 1 :]
        assert line["logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        keys(slots=1),
        keys(slots=3),
        runs.layout(tp=2),
        runs.layout(pp=4),
        runs.layout(tp=3, pp=2) | keys(slots=3),
        runs.layout(dp=2),
    ],
    ids=["1-slot", "3-slots", "tp2", "pp4", "tp3-pp2", "dp2"],
)
def test_samples_do_not_depend_on_batching_or_layout(llama, change):
    ends = {"model.inference.sampling_params.end_strings": ["t", "o"]}
    expected = [line["token_ids"] for line in generate(llama, PROMPTS * 2, overrides=keys() | ends)]
    assert len(set(map(len, expected))) > 3 and expected[:7] != expected[7:]
    assert [line["token_ids"] for line in generate(llama, PROMPTS * 2, overrides=keys() | change | ends)] == expected


@pytest.fixture
def rows_computed(monkeypatch):
    counts, forward = [], Decoder.forward
    monkeypatch.setattr(
        Decoder, "forward", lambda self, run, x: counts.append(len(run.tokens)) or forward(self, run, x)
    )
    return counts


def test_a_shared_prompt_is_computed_once_and_freed_slots_are_refilled(llama, rows_computed):
    prompts = [list(range(10, 60)), list(range(70, 110))] * 8
    lengths = [
        len(line["token_ids"]) for line in generate(llama, prompts, overrides=keys(40, slots=4, end_strings=["a", "t"]))
    ]
    assert sum(rows_computed) == 50 + 40 + sum(length - 1 for length in lengths)
    ordered = lengths[::2] + lengths[1::2]
    assert len(rows_computed) < sum(max(ordered[first : first + 4]) for first in range(0, 16, 4))  # fixed batches


def test_an_end_string_may_span_tokens_and_end_inside_one(llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    cases = 0
    for index, free in enumerate(generate(llama, PROMPTS, overrides=keys(60))):
        pieces = [tokenizer.decode(token, skip_special_tokens=True) for token in free["token_ids"]]
        for last in range(3, len(pieces)):
            end = "".join(pieces[last - 2 : last]) + pieces[last][:1]
            if len(pieces[last]) > 1 and end.isascii() and all(pieces[last - 2 : last]):
                line = generate(llama, PROMPTS, overrides=keys(60, end_strings=[end]))[index]
                assert line["finished"] and line["token_ids"] == free["token_ids"][: last + 1]
                assert line["response"] == free["response"].partition(end)[0]
                cases += 1
                break
    assert cases >= 2


def test_stop_tokens_and_the_minimum_length(llama, tmp_path):
    first = generate(llama, PROMPTS[:1], overrides=keys(use_greedy=True))[0]
    assert not first["finished"]
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, first["token_ids"][0]]}))
    line = generate(folder, PROMPTS[:1], overrides=keys(use_greedy=True))[0]
    assert (line["token_ids"], line["response"], line["finished"]) == (first["token_ids"][:1], "", True)
    assert len(generate(folder, PROMPTS[:1], overrides=keys(min_length=5, use_greedy=True))[0]["token_ids"]) >= 5


def test_ids_beyond_the_tokenizer_leave_a_response_unfinished(tmp_path):
    folder = tiny.make_model(tmp_path, vocab_size=330)
    lines = generate(folder, PROMPTS * 4, overrides=keys(200, end_strings=["a", "t"]))
    assert [line["finished"] for line in lines] == [max(line["token_ids"]) < 299 for line in lines]
    assert {line["finished"] for line in lines} == {True, False}


def test_generation_stops_at_the_last_position(gpt2):
    assert len(generate(gpt2, [[5] * 250], overrides=keys(100, min_length=100))[0]["token_ids"]) == 5
    with pytest.raises(InputError, match="row 2: the prompt has 255 tokens"):
        generate(gpt2, [[5], [5] * 255])


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.7), (20, 0.5), (1000, 0.01)])
def test_filters_match_transformers(top_k, top_p):
    logits = 2 * torch.randn(16, 300, generator=torch.Generator().manual_seed(0))
    expected = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
    assert keep_likeliest(logits, top_k, top_p).equal(TopPLogitsWarper(top_p)(None, expected))


def test_the_noise_is_numpys():
    seeds = [*range(40), 2**63 + 5]
    states = first_states(seeds)
    noise = torch.cat([gumbel_noise(states, count) for count in (1, 450, 450, 7)], 1)
    expected = np.stack([np.random.default_rng(seed).gumbel(size=908) for seed in seeds])
    torch.testing.assert_close(noise, torch.from_numpy(expected).float(), rtol=0, atol=1e-6)


def test_draws_follow_the_softmax():
    tokens, shares = [0, 1, 255, 256, 600, 699], torch.tensor([0.05, 0.3, 0.1, 0.15, 0.35, 0.05])
    logits = torch.full((8000, 700), -torch.inf)
    logits[:, tokens] = shares.log() + 3
    counts = draw(logits, first_states(range(8000)))[0].bincount(minlength=700)
    assert counts[tokens].sum() == 8000
    assert ((counts[tokens] - 8000 * shares) ** 2 / (8000 * shares)).sum() < 20.5  # chi-square, 5 degrees, p = 0.001
