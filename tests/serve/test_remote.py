"""Clients against mock servers, the servers' refusals at start-up, and importance weights."""

import json
import signal
import socket
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer
from tritonclient.utils import deserialize_bytes_tensor

from nemo_aligner import AlignerError, InputError, PPOTrainer, score
from nemo_aligner.batch.outputs import Outputs
from nemo_aligner.batch.sample import ints
from nemo_aligner.cli.main import main
from nemo_aligner.losses.base import Objective
from nemo_aligner.losses.grpo import GRPOLoss, GRPOLossSettings
from nemo_aligner.losses.policy_gradient import RolloutSample, WeightedLogprobLoss
from nemo_aligner.remote import endpoint
from nemo_aligner.rollout.builtin.sampler import LocalSampler
from tests.helpers import runs, tiny
from tests.helpers.servers import free_port


class LengthServer(BaseHTTPRequestHandler):
    """Speaks NeMo-Aligner's wire format and nothing more. A row's reward is its length."""

    def do_GET(self):
        if self.server.faults == [401]:
            return self.reply(401, {"error": "who are you?"})
        self.reply(200 if time.monotonic() > self.server.ready_at else 400, {"max_batch_size": 5})

    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        split = int(self.headers["Inference-Header-Content-Length"])
        last = json.loads(body[:split])["inputs"][-1]
        blob = body[-last["parameters"]["binary_data_size"] :]
        is_text = last["name"] == "sentences"
        lengths = list(map(len, deserialize_bytes_tensor(blob))) if is_text else np.frombuffer(blob, "<i8").tolist()
        with server.lock:
            server.sizes.append(len(lengths))
            server.at_once.append(server.at_once[-1] + 1)
            fault = server.faults.pop() if server.faults else None
        time.sleep(3 if fault == "hang" else 0.02)
        with server.lock:
            server.at_once.append(server.at_once[-1] - 1)
        if isinstance(fault, int):
            self.reply(fault, {"error": "no luck"})
        elif fault is None:
            self.reply(
                200, {"outputs": [{"name": "rewards", "datatype": "FP32", "shape": [len(lengths), 1], "data": lengths}]}
            )

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock():
    with ThreadingHTTPServer(("127.0.0.1", 0), LengthServer) as server:
        server.url, server.lock = f"http://127.0.0.1:{server.server_port}", threading.Lock()
        server.sizes, server.at_once, server.faults, server.ready_at = [], [0], [], 0
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def rewards(url, texts, **keys):
    return [line["reward"] for line in score(url, [{"text": text} for text in texts], overrides={"remote": keys})]


def test_a_client_waits_splits_retries_and_bounds_what_is_in_flight(mock, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    mock.ready_at, mock.faults = time.monotonic() + 1, ["close", 503]
    assert rewards(mock.url, ["a" * n for n in range(1, 43)], requests_in_flight=2) == list(range(1, 43))
    assert (len(mock.sizes), max(mock.sizes), max(mock.at_once)) == (9 + 2, 5, 2)


@pytest.mark.parametrize(
    ("faults", "message", "attempts"),
    [
        ([400], "refused a request: no luck", {1}),
        (["hang"], "did not reply in 1 s", {1}),
        (["close"] * 99, "lost", {2, 3}),
    ],
)
def test_a_failure_names_the_address_and_the_setting(mock, faults, message, attempts):
    mock.faults = faults
    with pytest.raises(AlignerError, match=message) as failure:
        rewards(mock.url, ["a"], timeout=1, retry_seconds=0.5)
    assert f"{mock.url} (--model)" in str(failure.value) and len(mock.sizes) in attempts


def test_a_gateway_that_wants_a_token_is_not_waited_for(mock):
    mock.faults = [401]
    with pytest.raises(InputError, match=r"who are you\?\. Give its token"):
        rewards(mock.url, ["a"], startup_timeout=600)


def test_a_server_that_is_not_ours_is_sent_the_policys_ids(mock, llama, tmp_path, warnings_):
    samples = runs.lines(
        runs.train("grpo", llama, tmp_path, {"trainer.max_steps": 1}, reward=mock.url).out / "samples.jsonl"
    )
    tokenizer = AutoTokenizer.from_pretrained(llama)
    assert [each["reward"] for each in samples] == [len(tokenizer.encode(x["prompt"] + x["response"])) for x in samples]
    assert any("does not name its tokenizer" in message for message in warnings_)


@pytest.mark.parametrize(
    "key", ["remote_critic_rm.critic", "remote_critic_rm.reward_model", "model.ppo.generation_url"]
)
def test_a_closed_port_is_named_with_its_setting(llama, tmp_path, key):
    port = free_port()
    is_url = key.endswith("url")
    keys = {key: f"http://localhost:{port}"} if is_url else {f"{key}.port": port}
    with pytest.raises(InputError, match=rf"localhost:{port}\S* \({key}\) did not come up.*Connection refused"):
        runs.train(
            "ppo", llama, tmp_path, keys, {"remote.startup_timeout": 0}, reward=tiny.count_letter if is_url else None
        )


@pytest.mark.parametrize(
    "url", ["localhost:8000", "http://", "http://host:port", "http://a b:1", "http://me:pw@localhost"]
)
def test_a_malformed_address_is_refused(llama, tmp_path, url):
    with pytest.raises(InputError, match=r"model\.grpo\.generation_url: .* is not an address"):
        runs.train("grpo", llama, tmp_path, {"model.grpo.generation_url": url})


@pytest.mark.parametrize(
    ("keys", "has_reward", "critic", "reward"),
    [
        ({}, False, "http://localhost:5556", "http://localhost:5556/reward_model"),
        ({"combine_rm_and_critic_server": False}, False, "http://localhost:5556", "http://localhost:5555/reward_model"),
        ({"critic": {"ip": "b"}, "reward_model": {"ip": "c", "name": "r"}}, False, "http://b:5556", "http://c:5555/r"),
        ({"critic": {"port": 1}, "pad_to_length": 512}, True, "http://localhost:1", None),
        ({}, True, None, None),
    ],
)
def test_upstreams_scripts_fall_back_on_its_ports(keys, has_reward, critic, reward):
    settings = PPOTrainer("m", [], overrides={"remote.default_ports": True, "remote_critic_rm": keys}).settings
    assert (settings.critic_url(has_reward), (settings.reward_server(has_reward) or [None])[0]) == (critic, reward)


@pytest.mark.parametrize("kind", ["reward", "critic", "generate"])
def test_a_server_needs_a_token_beyond_loopback_and_a_free_port(reward_model, kind, capsys, monkeypatch):
    monkeypatch.delenv("NEMO_ALIGNER_TOKEN", raising=False)
    command = ["serve", kind, "--model", str(reward_model)]
    assert main([*command, "--host", "0.0.0.0"]) == 2
    assert "needs a token" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main([*command, "--port", str(taken.getsockname()[1])]) == 2
    assert "Address already in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kind", "module", "extra"),
    [("reward", "pytriton", "pytriton"), ("critic", "pytriton", "pytriton"), ("generate", "aiohttp", "serve")],
)
def test_a_server_names_the_extra_that_it_lacks(llama, capsys, monkeypatch, kind, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(["serve", kind, "--model", str(llama)]) == 2
    assert f"pip install '.[{extra}]'" in capsys.readouterr().err


@pytest.mark.parametrize(
    "loss", [WeightedLogprobLoss(1.0, importance_cap=2), GRPOLoss(1.0, GRPOLossSettings(), 100, importance_cap=2)]
)
def test_hand_worked_importance_weights(loss):
    """The trainer finds the tokens 0.5, 1.5 and 4 times as likely as the sampler did. The last is cut to 2."""
    sampled, logprobs = torch.tensor([0.4, 0.2, 0.1]).log(), torch.tensor([0.2, 0.3, 0.4]).log().requires_grad_()
    samples = [RolloutSample(tokens=ints(range(4)), sources=ints(range(3)), advantage=3.0, sampler_logprobs=sampled)]
    total, _ = Objective(loss, loss.counts(samples))(Outputs(samples, logprobs, torch.zeros(3)))
    assert torch.autograd.grad(total, logprobs)[0].tolist() == pytest.approx([-0.5, -1.5, -2])


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "reinforce"])
def test_each_algorithm_applies_the_weights_to_a_sampler_that_may_differ(llama, tmp_path, monkeypatch, algorithm):
    generate = LocalSampler.generate

    def overconfident(self, requests):
        completions = generate(self, requests)
        for each in completions.own:
            each.logprobs.add_(np.log(4))
        return completions

    def grad_norm(cap):
        keys = {"trainer.max_steps": 1, "trainer.precision": "bf16", f"model.{algorithm}.importance_cap": cap}
        return runs.train(algorithm, llama, tmp_path / str(cap), keys).metrics["train/grad_norm"]

    monkeypatch.setattr(LocalSampler, "generate", overconfident)
    assert grad_norm(2.0) == pytest.approx(grad_norm(None) / 4, rel=0.1)


def test_an_address_without_its_scheme_is_pointed_out(llama, tmp_path):
    with pytest.raises(InputError, match="write it as http://localhost:5555"):
        runs.train("grpo", llama, tmp_path, reward="localhost:5555")


def test_a_signal_ends_the_wait_for_a_server(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "_reason", lambda error: signal.raise_signal(signal.SIGTERM))  # after a refusal
    result = runs.train("grpo", llama, tmp_path, reward=f"http://127.0.0.1:{free_port()}")
    assert (result.stopped, result.step) == ("SIGTERM", 0)
