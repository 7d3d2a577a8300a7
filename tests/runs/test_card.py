"""The model card, as the hub's library and a Markdown parser read it."""

import functools
import hashlib
import json
import shutil

import pytest
import yaml
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from nemo_aligner.cli.main import main
from nemo_aligner.models.files import ModelFiles
from nemo_aligner.models.fingerprint import fingerprint
from nemo_aligner.runs.card import public_name
from tests.helpers import runs, tiny

ONE_STEP = {"trainer.max_steps": 1}


def parsed(folder):
    return MarkdownIt().parse(ModelCard.load(folder / "README.md").text)


def block(folder, language):
    (found,) = [token.content for token in parsed(folder) if token.type == "fence" and token.info == language]
    return found


def test_it_gives_the_method_base_data_settings_and_metrics(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *arguments, **named: llama)
    rows = tiny.pair_rows(9)
    files = {"rows": tiny.write_rows(tmp_path / "pairs.jsonl", rows), "val": tiny.pair_rows(3, seed=1)}
    unused_lora = {"peft_scheme": "none", "lora_tuning": {"column_init_method": "xavier"}}  # as in NeMo-Aligner's files
    keys = {"model.optim.betas": [0.5, 0.6], "model.peft": unused_lora}
    result = runs.train("dpo", "someone/tiny-llama", tmp_path / "run", keys, **files)
    card = ModelCard.load(result.model / "README.md")
    assert card.data.to_dict() == {
        "base_model": "someone/tiny-llama",
        "base_model_relation": "finetune",
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["nemo_aligner", "dpo"],
    }
    digest = hashlib.sha256("".join(json.dumps(row, sort_keys=True) for row in rows).encode()).hexdigest()
    assert f"`pairs.jsonl`, 9 rows, hash {digest[:12]}" in card.text and "3 rows" in card.text
    assert "(DPO) for 3 steps" in card.text and f"`val/loss`: {result.metrics['val/loss']:.4g}" in card.text
    saved = yaml.safe_load((result.out / "config.yaml").read_text())["model"]
    settings = yaml.safe_load(block(result.model, "yaml"))
    assert settings["model.optim.betas"] == [0.5, 0.6] and settings["model.optim.lr"] == saved["optim"]["lr"]
    assert settings["model.dpo.ref_policy_kl_penalty"] == saved["dpo"]["ref_policy_kl_penalty"]
    assert not any("lora" in key for key in settings)


@pytest.mark.parametrize("algorithm", ["sft", "rm"])
def test_its_example_runs_for_the_model_and_for_the_adapter(llama, tmp_path, algorithm):
    out = runs.train(algorithm, llama, tmp_path, ONE_STEP, runs.LORA, {"model.optim.lr": 1e-2}).out
    printed = []
    for name, library in (("model", "transformers"), ("adapter", "peft")):
        assert ModelCard.load(out / name / "README.md").data.library_name == library
        code = block(out / name, "python").replace("MODEL", str(out / name)).replace("BASE", str(llama))
        exec(code, {"print": printed.append})
    merged, adapted = printed
    assert merged == adapted if algorithm == "sft" else merged.item() == pytest.approx(adapted.item(), abs=1e-5)


def test_it_holds_no_path_or_secret_and_a_users_text_stays_text(llama, tmp_path):
    def judge(completions, key):
        return list(map(len, completions))

    odd = "<img src=x> `` [a](b) *c* |\n---\n# d.jsonl"
    text = "```\n<script>\n---\n: #"
    keys = runs.own_keys("chord", sampling_params={"end_strings": [text]}) | ONE_STEP
    keys |= {"exp_manager.wandb_logger_kwargs.key": "s3cret", "remote.token_file": "/s3cret"}
    keys |= {"model.data.index_mapping_dir": tmp_path / "s3cret"}
    result = runs.train(
        "chord",
        llama,
        tmp_path / "run",
        keys,
        rows=tiny.write_rows(tmp_path / odd, tiny.prompt_rows(4)),
        expert=tiny.write_rows(tmp_path / "expert.jsonl", tiny.chat_rows(5)),
        reward=[functools.partial(judge, key="s3cret"), f"{tiny.__file__}:count_letter"],
    )
    card = (result.model / "README.md").read_text()
    assert not any(str(each) in card for each in ("s3cret", tmp_path.parent, runs.ROOT))
    assert "`expert.jsonl`, 5 rows" in card and ModelCard(card).data.base_model is None
    inline = [child for token in parsed(result.model) for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert odd.replace("\n", "\\n") in [child.content for child in inline]
    settings = yaml.safe_load(block(result.model, "yaml"))
    assert settings["model.chord.sampling_params.end_strings"] == [text]
    assert settings["reward.source"] == ["judge", "tiny.py:count_letter"]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("http://me:pw@localhost:1/x?token=1", "a server"),
        ("/home/me/runs/sft/model", "sft/model"),
        ("~/me/rows.jsonl", "rows.jsonl"),
        ("../me/reward.py:f", "reward.py:f"),
        ("checkpoint@/home/me/llama", "llama"),
        ("org/name", "org/name"),
    ],
)
def test_what_is_shown_of_a_name(name, shown):
    assert public_name(name) == shown


def test_a_repeated_run_writes_the_same_card_which_is_no_part_of_the_model(llama, tmp_path):
    cards = [(runs.train("sft", llama, tmp_path / out, ONE_STEP).model / "README.md").read_bytes() for out in "aab"]
    assert len(set(cards)) == 1
    bare = shutil.copytree(tmp_path / "a/model", tmp_path / "bare", ignore=shutil.ignore_patterns("README.md"))
    assert main(["convert", str(tmp_path / "a/model"), str(tmp_path / "a.nemo")]) == 0
    forms = (bare, tmp_path / "a/model", tmp_path / "a.nemo")
    assert len({fingerprint(ModelFiles(str(each))) for each in forms}) == 1


def test_it_names_ipo_and_not_the_command_that_ran_it(llama, tmp_path):
    keys = {"model.dpo.preference_loss": "ipo", "trainer.max_steps": 1}
    assert "(IPO) for 1 step," in (runs.train("dpo", llama, tmp_path, keys).model / "README.md").read_text()
