"""The paged attention's Triton kernels, as far as a CPU can run them."""

import os
import subprocess
import sys

import pytest

from tests.helpers import runs

pytestmark = pytest.mark.slow

INTERPRETED = """
import torch
from nemo_aligner.kernels import paged, paged_triton

for heads in [(9, 3, 64), (2, 2, 4), (20, 1, 24)]:
    assert paged.kernel_agrees(torch.device("cpu"), torch.float32, *heads)

# More pages than the splits take at their usual size, and a pool that has moved since its addresses were handed out.
torch.manual_seed(0)
q, k, v = torch.randn(2, 4, 16), torch.randn(2, 2, 16), torch.randn(2, 2, 16)
pool, table, positions = paged.Pool(k, 3), torch.randperm(600).view(2, 300), torch.tensor([300 * 64 - 3, 64])
addresses = pool.addresses
pool.resize(600)
pool.keys.normal_(), pool.values.normal_()
for window in (None, 1000):
    actual = paged_triton.attend(q, k, v, addresses, table, positions, window, paged.PAGE)
    expected = paged.PagedAttention(table, positions).portable(q, k, v, pool, window)
    torch.testing.assert_close(actual, expected)
"""
COMPILED = """
import triton
from triton.backends.compiler import GPUTarget
from nemo_aligner.kernels.paged_triton import merge_kernel, split_kernel, store_kernel

sizes = {"PAGE": 64, "KV_HEADS": 8, "CHANNELS": 128, "CHANNEL_BLOCK": 128, "GROUP": 4, "GROUP_BLOCK": 16}
sizes["SPLIT_BLOCK"] = 64
for dtype in ("*bf16", "*fp32"):
    known = dict.fromkeys(["queries", "k", "v", "merged"], dtype) | dict.fromkeys(["outputs", "masses"], "*fp32")
    known |= dict.fromkeys(["addresses", "table", "positions"], "*i64") | dict.fromkeys(sizes, "constexpr")
    for kernel in (store_kernel, merge_kernel, split_kernel):
        types = {name: known.get(name, "i32") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, types, {name: sizes[name] for name in sizes if name in types})
        code = triton.compile(source, GPUTarget("cuda", 90, 32)).asm
        assert code["cubin"]
    # Pages are read 16 bytes at a time, although their address comes from memory.
    assert "cp.async.cg.shared.global" in code["ptx"] or "ld.global.v4" in code["ptx"]
"""


@pytest.fixture(scope="module")
def with_triton(tmp_path_factory):
    """Triton gets a folder of its own, since other packages take its presence for a GPU's."""
    folder = tmp_path_factory.mktemp("triton")
    install = ["pip", "install", "--quiet", "--no-deps", "--target", folder, "triton==3.6.0"]
    subprocess.run([sys.executable, "-m", *install], check=True)
    return os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{runs.ROOT}", "TRITON_HOME": str(folder)}


@pytest.mark.parametrize(("program", "interpret"), [(INTERPRETED, "1"), (COMPILED, "0")], ids=["interpreted", "sm_90"])
def test_the_kernels_are_right_in_the_interpreter_and_compile_for_an_h100(with_triton, program, interpret):
    environment = with_triton | {"TRITON_INTERPRET": interpret}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
