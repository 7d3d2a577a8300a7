"""PPO against real servers: the in-process run's result, through lost replies, kills and restarts."""

import shutil
import signal
import time

import numpy as np
import pytest
import torch
from pytriton.client import ModelClient
from pytriton.client.exceptions import PyTritonClientInferenceServerError
from transformers import AutoModelForSequenceClassification

from nemo_aligner import AlignerError, InputError
from tests.helpers import runs, tiny
from tests.helpers.servers import Server, free_port, lossy_relay, post, running

pytestmark = pytest.mark.slow

CRITIC = {"optim.name": "sgd", "optim.lr": 0.004, "global_batch_size": 3}
SCALE = {"reward_standardization.enable": True, "reward_standardization.mean": 0.1, "reward_standardization.std": 0.5}
ACTOR = runs.SGD | {"trainer.ppo.critic_warmup_steps": 1, "model.global_batch_size": 5, "remote.rows_per_request": 4}


def words(keys):
    return [f"model.{key}={value}" for key, value in keys.items()]


def inside(keys):
    return {f"critic.{key}": value for key, value in keys.items()}


def ppo(model, out, *keys, reward=None):
    return runs.train("ppo", model, out, ACTOR, *keys, reward=reward, val=tiny.prompt_rows(4, seed=1)).out


@pytest.fixture(scope="module")
def expected(llama, reward_model, tmp_path_factory):
    return ppo(llama, tmp_path_factory.mktemp("own"), inside(CRITIC | SCALE), reward=reward_model)


@pytest.fixture(scope="module")
def servers(llama, reward_model, tmp_path_factory):
    keys = ["--devices=2", "model.tensor_model_parallel_size=2", *words(CRITIC | SCALE)]
    critic = Server("critic", reward_model, "--out", tmp_path_factory.mktemp("critic"), *keys)
    with running(critic, Server("generate", llama, "--devices=2", "model.pipeline_model_parallel_size=2")) as both:
        yield both


@pytest.fixture
def combined(servers):
    return {"remote_critic_rm.critic.port": servers[0].port, "model.ppo.generation_url": servers[1].url}


@pytest.mark.parametrize("actor", [{}, runs.layout(dp=2)], ids=["one", "dp2"])
def test_a_combined_server_at_tp2_gives_the_in_process_run(llama, expected, combined, tmp_path, actor):
    runs.assert_same_run(ppo(llama, tmp_path, combined, actor), expected)


def test_a_served_critic_makes_the_same_passes(llama, reward_model, combined, tmp_path):
    passes = {"model.ppo.num_iterations": 2}
    own = ppo(llama, tmp_path / "own", passes, inside(CRITIC | SCALE), reward=reward_model)
    runs.assert_same_run(ppo(llama, tmp_path / "served", passes, combined), own)


def test_separate_servers_at_pp2_give_the_in_process_run(llama, reward_model, expected, combined, tmp_path):
    port = free_port()
    keys = [f"pretrained_checkpoint.restore_from_path={reward_model}", f"trainer.ppo.port={port}", "trainer.devices=2"]
    keys += ["trainer.ppo.combine_rm_and_critic_server=False", "model.pipeline_model_parallel_size=2"]
    keys += [f"exp_manager.explicit_log_dir={tmp_path / 'critic'}", "trainer.ppo.inference_micro_batch_size=2"]
    keys += ["++model.reward_model_type=regression", "++model.regression.num_attributes=1", "model.data.seq_length=256"]
    critic = Server(None, None, *keys, *words(CRITIC | SCALE), port=port, script="serve_ppo_critic.py")
    with running(critic, Server("reward", reward_model, *words(SCALE))) as (_, reward):
        apart = combined | {"remote_critic_rm.critic.port": port}
        with pytest.raises(InputError, match=r"no model 'reward_model'.*combine_rm_and_critic_server"):
            ppo(llama, tmp_path / "mistaken", apart)
        apart |= {"remote_critic_rm": {"combine_rm_and_critic_server": False, "reward_model": {"port": reward.port}}}
        runs.assert_same_run(ppo(llama, tmp_path / "served", apart), expected)


def test_a_retry_after_a_lost_reply_trains_nothing_twice(llama, expected, servers, combined, tmp_path):
    with lossy_relay(servers[0].port, b"critic_train/infer") as (port, dropped):
        out = ppo(llama, tmp_path, combined, {"remote_critic_rm.critic.port": port})
    assert len(dropped) == 11 and all(reply.startswith(b"HTTP/1.1 200") for reply in dropped)
    runs.assert_same_run(out, expected)


def test_upstreams_wire_format_trains_as_transformers_does(reward_model, servers):
    tokens = np.array([[5, 6, 7, 8, 0, 0], [9, 10, 11, 0, 0, 0]])
    lengths, mask = np.array([[4], [3]]), np.array([[0, 1, 1, 0, 0], [1, 1, 0, 0, 0]], np.float32)
    model = AutoModelForSequenceClassification.from_pretrained(reward_model)

    def values():
        return (model.score(model.model(torch.tensor(tokens)).last_hidden_state)[..., 0] - 0.1) / 0.5

    def call(name, **inputs):
        with ModelClient(servers[0].url, name) as client:
            return (client.infer_batch if name == "critic_infer" else client.infer_sample)(**inputs)

    call("critic_save", restore_step=np.array([0]))
    start, real = values(), np.arange(6) < lengths
    old, returns = start[:, :-1].detach().numpy(), np.ones((2, 5), np.float32)
    update = {"tokens": tokens, "returns": returns, "prev_values": old, "mask": mask}
    loss = ((start[:, :-1] - 1).square() * torch.tensor(mask)).sum() / 8
    assert call("critic_train", **update)["loss_mean"] == pytest.approx([loss.item()], rel=1e-4)
    assert call("critic_save", dummy_var=np.array([0]))["status"] == [0]
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.004 * (weight.grad + 0.1 * weight * (weight.ndim > 1))
    reply = call("critic_infer", tokens=tokens, sequence_lengths=lengths)
    np.testing.assert_allclose(reply["values"], values().detach() * real, atol=1e-4)
    np.testing.assert_allclose(reply["rewards"][:, 0], start.detach()[[0, 1], [3, 2]], atol=1e-4)  # frozen

    for change, message in [
        ({"mask": mask[:, :4].copy()}, "'mask' has the shape"),
        ({"tokens": tokens + 295}, "outside the vocabulary"),
        ({"returns": returns * np.nan}, "finite"),
        ({"session": np.array([7])}, "not this run's"),
    ]:
        with pytest.raises(PyTritonClientInferenceServerError, match=message) as refusal:
            call("critic_train", **update | change)
        assert "Traceback" not in str(refusal.value)
    np.testing.assert_array_equal(
        call("critic_infer", tokens=tokens, sequence_lengths=lengths)["values"], reply["values"]
    )


def test_runs_that_pass_through_one_folder_keep_their_own_critics(llama, expected, combined, tmp_path):
    first, two_steps = tmp_path / "run", {"trainer.max_steps": 2}
    ppo(llama, first, combined, {"trainer.max_steps": 1})
    shutil.copytree(first, tmp_path / "at_step_1")
    moved = ppo(llama, first, combined, two_steps).rename(tmp_path / "moved")
    ppo(llama, first, combined, two_steps, {"model.seed": 7})
    shutil.copytree(moved, tmp_path / "at_step_2")
    ppo(llama, moved, combined)
    torch.testing.assert_close(runs.weights(moved / "model"), runs.weights(expected / "model"), **runs.TOLERANCE)

    shutil.rmtree(first)
    ppo(llama, (tmp_path / "at_step_1").rename(first), combined, two_steps, {"model.seed": 8})
    with pytest.raises(InputError, match="saved by another attempt"):
        ppo(llama, tmp_path / "at_step_2", combined)


def test_settings_on_the_wrong_side_are_pointed_out(llama, combined, tmp_path, warnings_):
    with pytest.raises(InputError, match="would do so again"):
        ppo(llama, tmp_path / "twice", combined, inside(SCALE))
    assert not warnings_
    ppo(llama, tmp_path / "own", combined, inside(CRITIC), {"trainer.max_steps": 1}, reward=tiny.count_letter)
    assert "as model.*: critic.global_batch_size, critic.optim.lr" in warnings_[0]
    assert "mean 0 and std 1" in warnings_[1] and "uses 0.1 and 0.5" in warnings_[1]


def test_another_tokenizer_is_refused(gpt2, servers, tmp_path):
    keys = {"remote_critic_rm.critic.port": servers[0].port}
    with pytest.raises(InputError, match=rf"{servers[0].port} \(remote_critic_rm.critic\) has another tokenizer"):
        ppo(gpt2, tmp_path, keys, reward=tiny.count_letter)


def test_after_a_kill_and_a_restart_the_run_ends_as_an_uninterrupted_one(llama, tmp_path, monkeypatch):
    """The critic starts from the policy and uses AdamW. It dies an update ahead of the actor's checkpoint."""
    adam = {"optim.name": "adamw", "optim.lr": 1e-4, "global_batch_size": 3}
    steps = {"trainer.max_steps": 6, "trainer.ppo.save_interval": 2, "trainer.ppo.critic_warmup_steps": 0}
    expected = ppo(llama, tmp_path / "own", inside(adam), steps, reward=tiny.count_letter)
    ports = free_port(), free_port()
    keys = steps | {
        "remote_critic_rm.critic.port": ports[0],
        "model.ppo.generation_url": f"http://127.0.0.1:{ports[1]}",
    }
    keys |= {"remote.retry_seconds": 1}

    monkeypatch.setenv("NEMO_ALIGNER_TOKEN", "s3cret")

    def start(*critic_keys):
        critic = Server(
            "critic", llama, "--out", tmp_path / "critic", *words(adam), *critic_keys, port=ports[0], token="s3cret"
        )
        return running(critic, Server("generate", llama, port=ports[1], token="s3cret"))

    def until_killed(server, update, named):
        def reward(trainer_state, **columns):
            if trainer_state.global_step == update and not killed:
                server.end(signal.SIGKILL)
                killed.append(time.monotonic())
            return tiny.count_letter(**columns)

        killed = []
        with pytest.raises(AlignerError, match=rf"lost the .* server at http://\S+:{server.port} \({named}\)"):
            ppo(llama, tmp_path / "served", keys, reward=reward)
        assert time.monotonic() - killed[0] < 60

    with start() as (critic, _):
        for model, name in (("critic_train", "update_id"), ("critic_save", "dummy_var")):
            body = {"inputs": [{"name": name, "datatype": "INT64", "shape": [1], "data": [0]}]}
            assert "token is wrong or missing" in post(f"{critic.url}/v2/models/{model}/infer", body)[1]["error"]
        until_killed(critic, 5, "remote_critic_rm.critic")
    (saved,) = (tmp_path / "critic").glob("actor_*/checkpoints")
    half_removed = shutil.copytree(saved / "step_00000002", saved / ".unfinished-old-step_00000002")
    with start("--devices=2", "model.pipeline_model_parallel_size=2") as (critic, generator):
        until_killed(generator, 7, "model.ppo.generation_url")
        with Server("generate", llama, port=ports[1]):
            runs.assert_same_run(ppo(llama, tmp_path / "served", keys, reward=tiny.count_letter), expected)
        assert critic.end() == 0 and not half_removed.exists()

    own = {path.name for path in (tmp_path / "served" / "checkpoints").iterdir()}
    assert own <= {path.name for path in (tmp_path / "critic").glob("actor_*/checkpoints/*")}
    with pytest.raises(InputError, match="critic is on a server"):
        ppo(llama, tmp_path / "served", steps, {"trainer.max_steps": 7}, reward=tiny.count_letter)
