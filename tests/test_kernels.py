"""The fused head and tree attention, against plain autograd."""

import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen

from nemo_aligner.batch.tree import pack
from nemo_aligner.console import speak
from nemo_aligner.kernels import attention, head
from nemo_aligner.parallel.group import Group
from tests import runs


@pytest.mark.parametrize("kept", [0, 1500, 10**6], ids=["recomputed", "partly-kept", "kept"])
@pytest.mark.parametrize("entropy_weight", [0.0, 0.3])
def test_the_head_matches_full_logits(monkeypatch, kept, entropy_weight):
    monkeypatch.setitem(head.TILE_LOGITS, "cpu", 1)
    monkeypatch.setattr(head, "KEPT_LOGITS", kept)
    torch.manual_seed(0)
    hidden, weight = torch.randn(11, 8, requires_grad=True), torch.randn(201, 8, requires_grad=True)
    tokens, scale, sink = torch.tensor([0, 63, 64, 200, *range(7)]), torch.randn(11), torch.zeros(201, 8)

    shard = head.VocabularyShard(weight, 0, Group(), sink)
    logprobs, entropy = head.target_logprobs(hidden, shard, tokens, 0.6, with_entropy=True)
    loss = scale @ (logprobs + entropy_weight * entropy if entropy_weight else logprobs)
    actual = logprobs, entropy, *torch.autograd.grad(loss, hidden), sink

    full = torch.distributions.Categorical(logits=hidden @ weight.T / 0.6)
    loss = scale @ (full.log_prob(tokens) + entropy_weight * full.entropy())
    expected = full.log_prob(tokens), full.entropy(), *torch.autograd.grad(loss, (hidden, weight))
    torch.testing.assert_close(actual, expected, **runs.TOLERANCE)


PEAK = """
import re, torch
from nemo_aligner.kernels.head import VocabularyShard, target_logprobs
from nemo_aligner.parallel.group import Group
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
hidden, weight = torch.randn(4096, 16, requires_grad=True), torch.randn(150_000, 16)
shard, before = VocabularyShard(weight, 0, Group(), torch.zeros_like(weight)), peak()
sum(target_logprobs(hidden, shard, torch.arange(4096), with_entropy=True)).sum().backward()
print(peak() - before)
"""


def test_the_head_never_holds_the_full_logits():
    growth = int(subprocess.run([sys.executable, "-c", PEAK], capture_output=True, check=True).stdout)
    assert 0 < growth < 4096 * 150_000 * 4 / 4


def documented_varlen(q, k, v, query_bounds, key_bounds, most_queries, most_keys, *, window_size, align=1):
    """What flash attention documents: causal masks end at the last key. Like torch 2.11's, it needs equal heads."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and window_size[1] == 0
    assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())
    outputs = []
    for (q0, q1), (k0, k1) in zip(pairwise(query_bounds), pairwise(key_bounds), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q[q0:q1], k[k0:k1]) / q.shape[2] ** 0.5
        visible = torch.ones(q1 - q0, k1 - k0, dtype=torch.bool).tril(int(align * ((k1 - k0) - (q1 - q0))))
        if window_size[0] >= 0:
            visible = visible.triu(int((k1 - k0) - (q1 - q0)) - window_size[0])
        outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(2), v[k0:k1]))
    return torch.cat(outputs)


@pytest.fixture
def use_varlen(monkeypatch):
    def clear():
        attention.varlen_agrees.cache_clear()
        attention._takes_grouped_heads.cache_clear()

    clear()
    yield lambda function: monkeypatch.setattr(varlen, "varlen_attn", function)
    clear()


@pytest.mark.parametrize("backend", ["portable", "varlen"])
def test_packed_rows_attend_as_they_do_alone(use_varlen, backend):
    use_varlen(documented_varlen)
    rows = [[1, 2, 3, 4, 5, 0], [1, 2, 3, 9, 0], [7, 8, 0], [1, 2, 3, 4, 6, 6, 0]]
    batch = pack([runs.sample(row) for row in rows], True, runs.CPU)
    torch.manual_seed(0)
    q, k, v = inputs = [torch.randn(len(batch.tokens), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    packed = getattr(attention.TreeAttention(batch.segments), backend)(q, k, v)[torch.cat(batch.paths)]
    attend = torch.nn.functional.scaled_dot_product_attention
    alone = [
        attend(*(x[path].transpose(0, 1) for x in inputs), is_causal=True, enable_gqa=True) for path in batch.paths
    ]
    alone = torch.cat(alone, 1).transpose(0, 1)
    grad = torch.randn_like(alone)
    actual, expected = ((x, *torch.autograd.grad(x, inputs, grad)) for x in (packed, alone))
    torch.testing.assert_close(actual, expected, **runs.TOLERANCE)


@pytest.mark.parametrize("sliding", [False, True])
@pytest.mark.parametrize("align", [1, 0], ids=["right", "wrong-corner"])
def test_the_flash_path_is_used_only_if_it_agrees(use_varlen, warnings_, align, sliding):
    speak(True)
    use_varlen(lambda *args, window_size: documented_varlen(*args, window_size=window_size, align=align))
    assert attention.varlen_agrees(runs.CPU, torch.bfloat16, 4, 2, 16, sliding) == bool(align)
    assert len(warnings_) == 1 - align
