"""A pytest plugin that runs the `gpu` tests without a GPU: `pytest -p tests.helpers.posed_gpu -m gpu`.

Tensors stay on the CPU, so their values are real, but those that were made on or moved to "cuda" say that they are
there. Mixing the two kinds raises, as it would with a GPU. Whatever would make the host wait is counted, and so is each
operation that would launch a kernel. CUDA's own kernels, the compiler and graphs are replaced by plain PyTorch, so this
checks the code around them, and not the kernels themselves. It patches PyTorch for good, so it needs its own process.
"""

import inspect
import sys
import threading
import weakref
from collections import Counter
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import varlen
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_WAITING = {"_local_scalar_dense", "nonzero", "bincount", "masked_select", "_unique2", "equal", "is_nonzero"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "detach", "lift_fresh"}

waits, launches = Counter(), Counter()
"""By the line of the package that caused them, and by operation."""
_storages, _state = weakref.WeakSet(), SimpleNamespace(may_wait=True)


class _Thread(threading.local):
    in_kernel = False
    was_there = False
    """Whether the last operation on tensors ran on the device."""


_thread = _Thread()


def _tensors(values):
    found = []
    for each in values:
        found += [each] if isinstance(each, Tensor) else _tensors(each) if isinstance(each, list | tuple) else ()
    return found


def _is_there(x):
    return isinstance(x, Tensor) and not x.is_meta and x.layout == torch.strided and x.untyped_storage() in _storages


def _seems_there(x):
    return not _thread.in_kernel and _is_there(x)


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _wait(reason):
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals["__name__"].startswith("nemo_aligner"):
        frame = frame.f_back
    line = f"{frame.f_globals['__name__']}:{frame.f_lineno}"
    waits[f"{line} ({reason})"] += 1
    if not _state.may_wait:
        raise RuntimeError(f"the host waits for the device at {line} ({reason})")


@contextmanager
def _in_kernel():
    before, _thread.in_kernel = _thread.in_kernel, True
    try:
        yield
    finally:
        _thread.in_kernel = before


def _check_mixing(name, arguments, named, tensors):
    """Raise if an operation mixes the host's tensors with the device's in a way that CUDA does not allow."""
    on_host = [x for x in tensors if not _is_there(x) and x.ndim and x.numel()]
    if name == "copy_":
        if _is_there(arguments[0]) != _is_there(arguments[1]) and not any(arguments[2:]):
            _wait("a blocking copy")
        return
    if name.startswith("index") and isinstance(arguments[1], list) and _is_there(arguments[0]):
        indices = [each for each in arguments[1] if each is not None]
        if any(each.dtype == torch.bool or not _is_there(each) for each in indices):
            _wait("an index that is a mask, or on the host")
        on_host = [x for x in on_host if not any(x is each for each in indices)]
    if on_host:
        raise RuntimeError(f"{name} got tensors on both the host and the device")
    if name in _WAITING or (name == "repeat_interleave" and named.get("output_size") is None):
        _wait(name)


class _Device(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        name, named = operation.overloadpacket.__name__, dict(named or {})
        tensors = _tensors([*arguments, *named.values()])
        # Autograd makes its zeros on the true device, so they go where the last operation ran.
        is_autograds = not tensors and _thread.was_there and torch._C._current_graph_task_id() != -1
        is_there = any(map(_is_there, tensors))
        _thread.was_there = is_there if tensors else _thread.was_there
        if _is_cuda(named.get("device")):
            if name == "_to_copy" and not is_there and not named.get("non_blocking"):
                _wait("a blocking copy")
            named["device"], is_there = CPU, True
        elif is_there and not _thread.in_kernel:
            _check_mixing(name, arguments, named, tensors)
        if is_there and not (_thread.in_kernel or operation.is_view or name in _FREE):
            launches[name] += 1
        is_there = name != "copy_" and (is_there or is_autograds or _thread.in_kernel)
        result = _in_fp32(operation, arguments, named) or (operation(*arguments, **named),)
        _storages.update(x.untyped_storage() for x in (_tensors(result) if is_there else ()))
        return result[0]


def _in_fp32(operation, arguments, named):
    """The products with an `out_dtype`, which only CUDA has."""
    if operation in (torch.ops.aten.mm.dtype_out, torch.ops.aten.addmm.dtype_out):
        *added, left, right, dtype = arguments
        assert left.dtype == right.dtype == torch.bfloat16 and named["out"].dtype == dtype == torch.float32
        return (named["out"].copy_(sum(added, left.float() @ right.float())),)
    return None


def kernel(function):
    """The function as one launch, with every input on the device."""

    @wraps(function)
    def launch(*arguments, **named):
        if not all(map(_is_there, _tensors([*arguments, *named.values()]))):
            raise RuntimeError(f"the kernel {function.__name__} got a tensor on the host")
        launches[function.__name__] += 1
        with _in_kernel():
            return function(*arguments, **named)

    return launch


def flash_attention(q, k, v, query_bounds, key_bounds, most_queries, most_keys, window_size, **options):
    """As FlashAttention documents it: each sequence's mask is aligned to its last key."""
    assert q.dtype == torch.bfloat16 and query_bounds.dtype == key_bounds.dtype == torch.int32 and window_size[1] == 0
    queries, keys, outputs = query_bounds.diff().tolist(), key_bounds.diff().tolist(), []
    assert most_queries >= max(queries) and most_keys >= max(keys)
    for parts in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        rows, columns = len(parts[0]), len(parts[1])
        seen = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
        seen = seen.triu(columns - rows - window_size[0]) if window_size[0] >= 0 else seen
        by_head = (x.float().transpose(0, 1)[None] for x in parts)
        outputs.append(F.scaled_dot_product_attention(*by_head, seen, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs).to(q.dtype)


class Graph:
    """A capture must not wait. A replay is one launch, which writes to the same output."""

    def __init__(self, work, other):
        before, _state.may_wait = _state.may_wait, False
        try:
            self._work, self._output = work, work()
        finally:
            _state.may_wait = before

    def replay(self):
        before = launches.copy()
        self._output.copy_(self._work())
        launches.clear()
        launches.update(before + Counter(["graph"]))
        return self._output


def _pose_tensors():
    base, to, tensor = torch._C.TensorBase, Tensor.to, torch.tensor
    _device_constructors()  # it remembers the real `torch.tensor`, which `with torch.device(...)` must recognise

    def moved(self, *arguments, **named):
        device = named.get("device", next((x for x in arguments if isinstance(x, str | torch.device)), None))
        if not _seems_there(self) or device is None or str(device) == "meta":
            return to(self, *arguments, **named)
        if not _is_cuda(device):
            if not named.get("non_blocking"):
                _wait("a copy to the host")
            _storages.discard((self := self.clone()).untyped_storage())
        arguments = [CPU if x is device else x for x in arguments]
        return to(self, *arguments, **named | ({"device": CPU} if "device" in named else {}))

    def made(data, *, device=None, **named):
        return tensor(data, **named).to(device) if _is_cuda(device) else tensor(data, device=device, **named)

    def as_list(self):
        if _seems_there(self):
            _wait("tolist")
        return base.tolist(self)

    def as_numpy(self, **named):
        if _seems_there(self):
            raise TypeError("a tensor on the device cannot become a NumPy array")
        return base.numpy(self, **named)

    Tensor.device = property(lambda x: CUDA if _seems_there(x) else base.device.__get__(x))
    Tensor.is_cuda = property(_seems_there)
    Tensor.is_cpu = property(lambda x: base.is_cpu.__get__(x) and not _seems_there(x))
    Tensor.to, Tensor.tolist, Tensor.numpy, torch.tensor = moved, as_list, as_numpy, made
    Tensor.cpu, Tensor.pin_memory = lambda x: x.to("cpu"), lambda x: x.clone()
    Tensor.new_tensor = lambda x, data, **named: made(data, **{"dtype": x.dtype, "device": x.device} | named)


def _pose_runtime():
    """Only our code and its tests see a GPU. PyTorch's own modules would try to use it."""

    def for_us(module, name, fake):
        real = getattr(module, name)

        def either(*arguments, **named):
            is_ours = sys._getframe(1).f_globals["__name__"].startswith(("nemo_aligner", "tests."))
            return (fake if is_ours else real)(*arguments, **named)

        setattr(module, name, wraps(real)(either))

    event = SimpleNamespace(synchronize=lambda: _wait("an event"))
    stream = SimpleNamespace(synchronize=lambda: _wait("synchronize"), record_event=lambda: event)
    runtime = SimpleNamespace(cudaHostRegister=lambda place, size, flags: 0, cudaHostUnregister=lambda place: 0)
    answers = {"is_available": True, "device_count": 1, "is_bf16_supported": True, "get_device_capability": (9, 0)}
    answers |= {
        "current_stream": stream,
        "cudart": runtime,
        **dict.fromkeys(["set_device", "empty_cache", "check_error"]),
    }
    for name, answer in answers.items():
        for_us(torch.cuda, name, lambda *arguments, answer=answer, **named: answer)
    fork = torch.random.fork_rng
    for_us(torch.random, "fork_rng", lambda devices: fork([]))
    torch.cuda._lazy_init = lambda: None
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(_state, "may_wait", mode != "error")


def pytest_sessionstart():
    import torch._dynamo
    import torch.distributed.checkpoint  # noqa: F401  # before the patches, since it reads what they change

    from nemo_aligner.kernels import checked, paged
    from nemo_aligner.rollout.builtin import graphs

    _pose_tensors()
    _pose_runtime()
    signature, attend = inspect.signature(varlen.varlen_attn), kernel(flash_attention)
    varlen.varlen_attn = wraps(varlen.varlen_attn)(
        lambda *a, **named: signature.bind(*a, **named) and attend(*a, **named)
    )
    F.rms_norm = (lambda real: lambda x, *a, **k: (kernel(real) if _seems_there(x) else real)(x, *a, **k))(F.rms_norm)
    checked.fused.compiled = property(lambda self: kernel(self.portable))
    paged.PagedAttention.kernel = kernel(paged.PagedAttention.portable)
    graphs.CudaGraph = Graph
    run = threading.Thread._bootstrap_inner

    def run_posed(thread):
        with _Device():
            run(thread)

    threading.Thread._bootstrap_inner = run_posed
    _Device().__enter__()
