"""The CUDA paths against the CPU: `make test-gpu`."""

import pytest
import torch

from nemo_aligner.kernels.attention import varlen_agrees
from nemo_aligner.losses.language import NextTokenLoss
from nemo_aligner.parallel.mesh import World
from tests import runs, tiny

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (8, 8, 128)])
def test_variable_length_attention_passes_its_check(heads, kv_heads, head_dim):
    assert varlen_agrees(CUDA, torch.bfloat16, heads, kv_heads, head_dim)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_an_update_matches_the_cpu(tmp_path, dtype, tolerance):
    model = tiny.make_model(tmp_path, head_dim=16)
    samples = [runs.sample([*range(40), *range(first, first + 9)]) for first in (50, 60, 70)]
    expected = runs.open_engine(model, trainable=True).update(samples, NextTokenLoss())
    actual = runs.open_engine(model, World(CUDA), trainable=True, dtype=dtype).update(samples, NextTokenLoss())
    assert actual == pytest.approx(expected, rel=tolerance)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("axis", ["tp", "pp", "dp"])
def test_nccl_layouts_match_one_gpu(llama, tmp_path, axis):
    alone = runs.train("ppo", llama, tmp_path / "alone", runs.SGD)
    runs.assert_same_run(runs.train("ppo", llama, tmp_path / axis, runs.SGD, runs.layout(**{axis: 2})).out, alone.out)
