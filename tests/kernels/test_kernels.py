"""The fused head and tree attention, against plain autograd."""

import subprocess
import sys
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import varlen
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from nemo_aligner.batch.tree import Segments, pack
from nemo_aligner.console import speak
from nemo_aligner.kernels import attention, checked, cpu_attention, head, paged, pointwise
from nemo_aligner.parallel.group import Group
from tests.helpers import runs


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
    """What flash attention documents: causal masks end at the last key. Its signature is torch 2.11's."""
    assert query_bounds.dtype == key_bounds.dtype == torch.int32 and window_size[1] == 0
    assert (most_queries, most_keys) == (query_bounds.diff().max(), key_bounds.diff().max())
    outputs, (k, v) = [], (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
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
        attention._asks_about_grouped_heads.cache_clear()

    clear()
    yield lambda function: monkeypatch.setattr(varlen, "varlen_attn", function)
    clear()


@pytest.mark.parametrize("backend", ["portable", "blockwise", "varlen"])
def test_packed_rows_attend_as_they_do_alone(use_varlen, monkeypatch, backend):
    monkeypatch.setattr(cpu_attention, "BLOCK", 2)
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
    edited = [x.detach().index_fill(0, batch.paths[2], 9.0) for x in inputs]  # the row that shares no prefix
    before, after = (getattr(attention.TreeAttention(batch.segments), backend)(*each) for each in (inputs, edited))
    assert [before[path].equal(after[path]) for path in batch.paths] == [True, True, False, True]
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


def with_gradients(function, *inputs):
    output = function(*inputs)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output)
    return output, *torch.autograd.grad(output, inputs, grad)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(st.integers(0, 1), min_size=2, max_size=14), min_size=1, max_size=5),
    st.integers(1, 6),
    st.none() | st.integers(1, 9),
    st.booleans(),
)
def test_blocks_of_any_size_give_flash_attentions_result(rows, block, window, by_products):
    batch = pack([runs.sample(row) for row in rows], True, runs.CPU)
    tree, generator = attention.TreeAttention(batch.segments), torch.Generator().manual_seed(0)
    inputs = [torch.randn(len(batch.tokens), heads, 8, generator=generator).requires_grad_() for heads in (4, 2, 2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_attention, "BLOCK", block)
        patch.setattr(cpu_attention, "_LEAST_HEAD_DIM", 0)
        patch.setattr(cpu_attention, "takes_onednn", lambda q, keys: by_products and keys != 5)
        patch.setattr(varlen, "varlen_attn", documented_varlen)
        patch.setattr(attention, "_asks_about_grouped_heads", lambda: False)
        actual, expected = (
            with_gradients(partial(path, window=window), *inputs) for path in (tree.blockwise, tree.varlen)
        )
    torch.testing.assert_close(actual, expected, **runs.TOLERANCE)


def test_attention_stays_in_fp32_at_the_sizes_that_may_go_to_onednn():
    tree = attention.TreeAttention(pack([runs.sample([*range(250)])], True, runs.CPU).segments)
    inputs = [torch.randn(249, heads, 64).requires_grad_() for heads in (9, 3, 3)]
    actual, expected = (with_gradients(path, *inputs) for path in (tree.blockwise, tree.portable))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_the_norm_the_rotation_and_the_gate_match_transformers():
    torch.manual_seed(0)
    x, norm = torch.randn(7, 5, 8, requires_grad=True), LlamaRMSNorm(8, eps=1e-3)
    norm.weight.data.normal_()
    actual = with_gradients(lambda x, weight: pointwise.rms_norm(x, weight, 1e-3), x, norm.weight)
    torch.testing.assert_close(actual, with_gradients(lambda x, _: norm(x), x, norm.weight))

    def rotated(x):  # three heads of the five
        q, k = apply_rotary_pos_emb(x[:, :2], x[:, 2:3], angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))
        return torch.cat([q, k, x[:, 3:]], 1)

    angles = torch.randn(7, 4)
    actual = with_gradients(lambda x: pointwise.rotate(x, angles.cos()[:, None], angles.sin()[:, None], 3), x)
    torch.testing.assert_close(actual, with_gradients(rotated, x))
    wide = torch.randn(7, 10, requires_grad=True)
    expected = with_gradients(lambda x: F.silu(x[:, :5]) * x[:, 5:], wide)
    torch.testing.assert_close(with_gradients(pointwise.swiglu, wide), expected)


@pytest.mark.parametrize("path", ["by_lookup", "portable"])
@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize(
    "chains", [[[0, 1, 4], [0, 1, 2], [0, 3], [5]], [[2, 0], [1]], [[6, 5, 4, 3], [1]]], ids=["shared", "apart", "long"]
)
def test_paged_attention_is_attention_over_each_sequences_own_keys(chains, window, path):
    torch.manual_seed(0)
    q, new, cached = torch.randn(len(chains), 6, 8), torch.randn(2, len(chains), 2, 8), torch.randn(2, 7, 64, 2, 8)
    positions = [(len(chain) - 1) * 64 + 21 * index % 64 for index, chain in enumerate(chains)]
    expected = []
    for row, (chain, position) in enumerate(zip(chains, positions, strict=True)):
        past = torch.cat([cached[:, chain].flatten(1, 2)[:, :position], new[:, row, None]], 1)
        k, v = past[:, -(window or 0) :].transpose(1, 2)
        expected.append(F.scaled_dot_product_attention(q[row, :, None], k, v, enable_gqa=True)[:, 0])
    pool, cells = paged.Pool(new[0], 7), torch.arange(7 * 64)
    pool.store(cells // 64, cells % 64, *cached.flatten(1, 2))
    attention = paged.PagedAttention(torch.tensor([x + [6] * (4 - len(x)) for x in chains]), torch.tensor(positions))
    torch.testing.assert_close(getattr(attention, path)(q, *new, pool, window), torch.stack(expected))


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_compiled_code_that_fails_its_check_is_not_used(monkeypatch, warnings_, fault):
    speak(True)
    monkeypatch.setattr(checked, "compiles", lambda x: True)
    monkeypatch.setattr(torch, "compile", lambda function: torch.neg if fault == "wrong" else None)
    double = checked.fused(lambda x: 2 * x)
    assert [double(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert len(warnings_) == 1 and "portable path" in warnings_[0]


def test_a_heads_gradient_without_its_softmax_term_fails_the_check():
    logits = torch.randn(8, 1000, generator=torch.Generator().manual_seed(0))
    pulls = F.one_hot(torch.arange(8), 1000).float()
    right = pulls - logits.softmax(1)
    assert checked.agrees("it", lambda: right.bfloat16().float(), lambda: right)
    assert not checked.agrees("it", lambda: pulls, lambda: right)


def test_compiled_code_is_checked_again_when_it_is_recompiled_or_gave_only_zeros(monkeypatch):
    def compiled(x):
        torch._dynamo.utils.counters["stats"]["unique_graphs"] += len(x) == 2
        return x * (2 if len(x) == 1 else 3)

    monkeypatch.setattr(checked, "compiles", lambda x: True)
    monkeypatch.setattr(torch, "compile", lambda function: compiled)
    for first, second in ((torch.ones(1), torch.ones(2)), (torch.zeros(3), torch.ones(3))):
        double = checked.fused(lambda x: 2 * x)
        assert torch.equal(double(first), 2 * first) and double.is_trusted
        assert torch.equal(double(second), 2 * second) and not double.is_trusted


def test_a_shared_prefixs_gradients_are_summed_in_fp32():
    rows = torch.zeros(600, dtype=torch.int64)
    x = torch.ones(1, 1, 1, dtype=torch.bfloat16, requires_grad=True)
    attention.TreeAttention(Segments([1], [600], rows))._on_paths(x).sum().backward()
    assert x.grad.item() == 600  # in bf16, adding 1 to 256 changes nothing


def test_compiled_code_is_checked_again_for_other_constants(monkeypatch, warnings_):
    speak(True)
    monkeypatch.setattr(checked, "compiles", lambda x: True)
    monkeypatch.setattr(torch, "compile", lambda function: lambda x, factor: 2 * x)
    times = checked.fused(lambda x, factor: factor * x)
    assert [times(torch.ones(1), factor).item() for factor in (2, 3)] == [2, 3]
    assert len(warnings_) == 1
