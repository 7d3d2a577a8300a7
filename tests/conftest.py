import compileall
import gc
import logging
import multiprocessing.forkserver
import os

import huggingface_hub.constants
import pytest
import torch
import transformers

from nemo_aligner.console import log
from nemo_aligner.data import preparer
from nemo_aligner.rollout.builtin.sampler import LocalSampler

pytest.register_assert_rewrite("tests.helpers.agents", "tests.helpers.runs")
from tests.helpers import runs, tiny  # noqa: E402

gc.set_threshold(20_000, 10, 50)  # a full collection walks all that is imported, which takes most of a second
os.register_at_fork(after_in_child=gc.freeze)  # a child that collected an old gloo group would wait for its threads
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
os.environ["TOKENIZERS_PARALLELISM"] = "false"

LONGEST = """
test_cluster test_layouts test_transformers test_megatron_layouts test_install test_docs test_serve_ppo test_launch
test_agents test_posed_gpu
test_serve_reward test_serve_generate test_nemo_megatron test_export_versions test_tensorrt
test_released_runs test_folder_sequences test_resume test_dry_run test_benchmarks test_cli test_online
test_pretrained test_cache
""".split()  # noqa: SIM905


def pytest_configure(config):
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the layouts need more ranks than a machine has GPUs
        os.environ["OMP_NUM_THREADS"] = "1"  # a subprocess's threads would spin while they wait for a busy core
        if hasattr(os, "SCHED_BATCH"):
            # Otherwise gloo's receiving thread preempts the thread that holds its lock, and then spins on that lock.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    compileall.compile_dir(runs.ROOT / "nemo_aligner", quiet=1)  # even where Python is told to write no bytecode


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no worker is left alone with one at the end."""
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(scope="session", autouse=True)
def fork_server(request):
    """Starts the server that local ranks are forked from, with more imported in it than the package would."""
    if request.config.option.markexpr != "gpu":
        multiprocessing.set_forkserver_preload(["tests.helpers.fork_server"])
        multiprocessing.forkserver.ensure_running()


@pytest.fixture(scope="session", autouse=True)
def data_cache(tmp_path_factory):
    """Keeps the suite out of the user's cache of tokenised files, and leaves the hub's where it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    """Its tokenizer has no start token, pad token or chat template, and its config asks for dropout."""
    tokenizer = tiny.make_tokenizer(template=None, special=(), eos="<|endoftext|>")
    return tiny.make_model(tmp_path_factory.mktemp("gpt2"), "gpt2", tokenizer)


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """With `llama`'s tokenizer, and an embedding padded beyond it."""
    return tiny.make_model(tmp_path_factory.mktemp("teacher"), seed=1, num_hidden_layers=3, vocab_size=320)


@pytest.fixture(scope="session")
def reward_model(llama, tmp_path_factory):
    return runs.train("rm", llama, tmp_path_factory.mktemp("rm"), {"model.optim.lr": 3e-3}).model


def _logged(request, level):
    heard = []
    handler = logging.Handler(level)
    handler.emit = lambda record: heard.append(record.getMessage())
    log.addHandler(handler)
    request.addfinalizer(lambda: log.removeHandler(handler))
    return heard


@pytest.fixture
def warnings_(request):
    """The warnings that the package logs in this process."""
    return _logged(request, logging.WARNING)


@pytest.fixture
def messages(request):
    """All that it logs."""
    return _logged(request, logging.NOTSET)


@pytest.fixture
def passes(monkeypatch):
    """The splits that were tokenised, and not taken from the cache."""
    seen, convert = [], preparer.convert_split
    monkeypatch.setattr(preparer, "convert_split", lambda split, *rest: seen.append(split) or convert(split, *rest))
    return seen


@pytest.fixture
def rollouts(monkeypatch):
    seen, generate = [], LocalSampler.generate

    def recorded(self, requests):
        seen.append((completions := generate(self, requests)).own)
        return completions

    monkeypatch.setattr(LocalSampler, "generate", recorded)
    return seen
