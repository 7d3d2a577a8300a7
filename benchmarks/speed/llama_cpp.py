"""Rollouts from llama.cpp's server, in fp32, for a Llama model. It is not asked for log-probs, which we return."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import gguf
import httpx2
import psutil
import torch
from transformers import AutoModelForCausalLM

from benchmarks.speed.job import Job
from benchmarks.speed.work import Work


def _write_gguf(model: Any, tokenizer: Any, path: str) -> None:
    """conda-forge's llama.cpp comes without its converter."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_eos_token_id(tokenizer.eos_token_id)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates adjacent channels, not a head's two halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(str(names.get_name(name, [".weight"])), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def _server(job: Job, work: Work, path: str) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    slots, threads = job.rows * job.each, torch.get_num_threads()
    sizes = {"--port": port, "-np": slots, "-c": slots * (job.prompt_tokens + job.new_tokens + 8), "-t": threads}
    command = ["llama-server", "-m", path, "--offline", "--host", "127.0.0.1", "-kvu", "--cache-ram", "0"]
    command += [*(str(word) for pair in sizes.items() for word in pair), *job.settings["flags"]]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)
    with subprocess.Popen(command, env=environment) as server, client:
        try:
            while server.poll() is None:
                with suppress(httpx2.ConnectError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield client
            work.server_bytes = psutil.Process(server.pid).memory_info().rss  # it keeps all that it has touched
        finally:
            server.terminate()


def rollouts(job: Job, work: Work, out: str) -> float:
    model, path = AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.float32), str(Path(out, "model.gguf"))
    _write_gguf(model, work.tokenizer, path)
    prompts, together = list(map(work.ids, work.rows)), job.each if job.settings["grouped"] else 1
    greedy = model.generate(torch.tensor(prompts[:1]), max_new_tokens=4, do_sample=False)[0, len(prompts[0]) :].tolist()
    sampling = {"samplers": ["temperature"], "temperature": 1, "ignore_eos": True, "n_predict": job.new_tokens}

    def ask(prompt: list[int], **options: Any) -> list[list[int]]:
        body = {"prompt": prompt, "return_tokens": True, **options}
        reply = client.post("/completion", json=body).raise_for_status().json()
        return [each["tokens"] for each in (reply if isinstance(reply, list) else [reply])]

    def roll_out(prompts: list[list[int]]) -> list[list[int]]:
        asked = [prompt for prompt in prompts for _ in range(job.each // together)]
        with ThreadPoolExecutor(len(asked)) as pool:
            return [ids for group in pool.map(lambda x: ask(x, n_cmpl=together, **sampling), asked) for ids in group]

    with _server(job, work, path) as client:
        assert ask(prompts[0], temperature=0, n_predict=4) == [greedy], "the file is not the same model"
        roll_out([prompt[::-1] for prompt in prompts])  # not timed, as on our side
        started = time.perf_counter()
        answers = roll_out(prompts)
        seconds = time.perf_counter() - started
    work.generated([prompt for prompt in prompts for _ in range(job.each)], answers)
    return seconds
