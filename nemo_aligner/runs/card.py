"""Writes the model card in `model/` and `adapter/`. Cards get published, so they omit local paths and secrets."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from nemo_aligner import __version__
from nemo_aligner.config.settings import leaves
from nemo_aligner.engine.settings import LayoutSettings
from nemo_aligner.models.hub import split_revision
from nemo_aligner.models.source import ModelSource
from nemo_aligner.runs.state import START_ADAPTER, RunState

_METHODS = {
    "sft": "supervised fine-tuning (SFT)",
    "rm": "reward modelling",
    "dpo": "direct preference optimisation (DPO)",
    "ipo": "identity preference optimisation (IPO)",
    **dict.fromkeys(("rpo_sq", "rpo_bwd_kl", "rpo_fwd_kl"), "reward-aware preference optimisation (RPO)"),
    "simpo": "simple preference optimisation (SimPO)",
    "orpo": "odds ratio preference optimisation (ORPO)",
    "kto": "Kahneman-Tversky optimisation (KTO)",
    "spin": "self-play fine-tuning (SPIN)",
    "steerlm2": "SteerLM 2.0",
    "knowledge_distillation": "knowledge distillation",
    "ppo": "proximal policy optimisation (PPO)",
    "grpo": "group relative policy optimisation (GRPO)",
    "chord": "CHORD, which mixes GRPO with SFT",
    "reinforce": "REINFORCE with a leave-one-out baseline",
    "rs": "rejection sampling",
}
# Keys that the card omits: those that affect only where and how fast a run goes, and inference metrics' arguments,
# which may hold API keys.
_LEFT_OUT = re.compile(
    rf"(exp_manager|pretrained_checkpoint|remote\w*)\..+|\w+\.({'|'.join(LayoutSettings.model_fields)})"
    r"|trainer\.(devices|num_nodes|gpu_memory_gib|precision)|.+\.(inference_metrics|trt_llm|data_prefix)(\..+)?"
    r"|.+\.(activations_checkpoint_\w+|\w+_interval|rollout_micro_batch_size|num_logged_samples|timeout)"
)
_ALWAYS = re.compile(
    r"model\.(seed|global_batch_size|optim\.(lr|weight_decay)|(?!data|optim|peft|inference)\w+\.\w+)"
    r"|trainer\.\w+\.(initial_policy_kl_penalty|discount_factor|gae_lambda)"
)
# String values are shown only for the keys below, so that a new key cannot leak a path or a secret.
_NAMES = re.compile(r".+\.(source|restore_from_path|(preference_)?loss)")
_TEXT = re.compile(
    r".+\.(name|kd_loss|loss_\w+|reward_model_type|peft_scheme|quantization|implementation|target_modules|\w+_init_method|end_strings|overlong"
    r"|scale_rewards|importance_sampling_level|label|label_key|prompt_template|template_date|apply_chat_template|(chat_prompt_tokens|columns)\.\w+)"
)
_METRICS = re.compile(r"(train|rollout|val)/(.+/)?(loss|acc|rewards|distance|generation_length|init_policy_kl)")


@dataclass(frozen=True)
class Card:
    """The facts that go into a model card."""

    state: RunState
    source: ModelSource
    defaults: Mapping[str, Any]
    """The command's default settings, by dotted key."""
    shown_as: Mapping[str, Any]
    """Values to show instead of those in the settings, such as the name of a reward function passed in Python."""
    data: Mapping[str, Mapping[str, str]]
    """For each split, a description of each file."""
    uses_template: bool
    score_bias: Sequence[float] = ()
    """The bias of a reward head that came from NeMo. Transformers' heads have none, so the card's example adds it."""


def write_card(folder: Path, card: Card, is_adapter: bool) -> None:
    """Write the card as `README.md`. It holds no timestamps, so a repeated run writes the same bytes."""
    state, source, section = card.state, card.source, card.state.algorithm
    is_reward, has_lora = bool(source.info.scalars), source.info.has_adapters
    location, revision = split_revision(source.files.location)
    base, is_on_hub = public_name(location), not Path(location).is_absolute()
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if is_reward else "text-generation",
        **({"base_model": base, "base_model_relation": "adapter" if is_adapter else "finetune"} if is_on_hub else {}),
        "tags": ["nemo_aligner", section, *["lora"] * has_lora],
    }
    base += f"@{revision}" if revision else ""
    kind = "A LoRA adapter for" if is_adapter else "A reward model made from" if is_reward else "A fine-tune of"
    data = [
        f"- {_code(split)}: {_code(public_name(name))}, {description}"
        for split, origins in card.data.items()
        for name, description in origins.items()
    ]
    metrics = [f"- {_code(name)}: {value:.4g}" for name, value in state.metrics.items() if _METRICS.fullmatch(name)]
    settings = _public(_main_settings(card, has_lora))
    adapter = settings.get("model.peft.restore_from_path")
    earlier = {step: shown for step, values in state.earlier_settings.items() if (shown := _public(leaves(values)))}
    method = _METHODS.get(settings.get("model.dpo.preference_loss", section)) or _METHODS.get(section) or _code(section)
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {kind} {_code(base)}",
        f"Trained by {method} for {state.step} step{'s' * (state.step != 1)}, in "
        f"{state.precision}, with nemo_aligner {__version__}."
        + (f" It began from the adapter {_code(adapter)}." if adapter else "")
        + " Its LoRA adapter is merged into the weights." * (has_lora and not is_adapter),
        "## Use",
        "Replace `MODEL` with this folder or its name on the hub"
        + (", and `BASE` with the base model's." if is_adapter else "."),
        _fenced("python", _example(card, is_adapter)),
        "## Data",
        "The rows that were kept, and the start of their SHA-256 hash.",
        "\n".join(data),
        *(["## Metrics at the last step", "\n".join(metrics)] if metrics else []),
        "## Settings",
        "The main keys, and others that differ from their defaults. Layout keys, paths and addresses are left out.",
        _yaml(settings),
        *(f"Up to step {step}, these had other values:\n\n{_yaml(shown)}" for step, shown in earlier.items()),
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8", errors="replace")


def public_name(name: str) -> str:
    """A name that is safe to publish: a hub name or plain relative path as it is, else the path's last part.

    A run's `model/` or `adapter/` also keeps the name of the run's folder.
    """
    if "://" in name:
        return "a server"
    path = Path(name)
    if not (path.is_absolute() or name.startswith("~") or ".." in path.parts or "@" in name):
        return name
    return f"{path.parent.name}/{path.name}" if path.name in ("model", "adapter") else path.name


def _main_settings(card: Card, has_lora: bool) -> Iterator[tuple[str, Any]]:
    settings = dict(leaves(card.state.settings)) | dict(card.shown_as)
    for key, value in settings.items():
        section, is_tuning, _ = key.partition(".lora_tuning.")
        if is_tuning and settings.get(f"{section}.peft_scheme") == "none":
            continue  # it was not used, and a command that repeated it would turn LoRA on
        is_main = _ALWAYS.fullmatch(key) or (has_lora and key.endswith((".adapter_dim", ".target_modules")))
        # With a saved start adapter, the `lora_tuning` keys other than dropout were not used.
        if START_ADAPTER in card.state.model_fingerprints and key.startswith("model.peft.lora_tuning."):
            is_main, value = False, value if key.endswith("dropout") else card.defaults.get(key)
        if value != card.defaults.get(key) or (is_main and value is not None):
            yield key, value


def _public(settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    shown = {}
    for key, value in settings:
        items = value if isinstance(value, list) else [value]
        if _LEFT_OUT.fullmatch(key):
            continue
        if _NAMES.fullmatch(key):
            shown[key] = list(map(public_name, value)) if isinstance(value, list) else value and public_name(str(value))
        elif _TEXT.fullmatch(key) or all(isinstance(each, int | float | None) for each in items):
            shown[key] = value
    return shown


def _yaml(values: Mapping[str, Any]) -> str:
    return _fenced("yaml", yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def _example(card: Card, is_adapter: bool) -> str:
    scalars = card.source.info.scalars
    auto = "AutoModelForSequenceClassification" if scalars else "AutoModelForCausalLM"
    base = f'{auto}.from_pretrained("BASE"{f", num_labels={scalars}" * bool(scalars)})'
    lines = [
        *["import torch"] * bool(card.score_bias),
        *["from peft import PeftModel"] * is_adapter,
        f"from transformers import {auto}, AutoTokenizer\n",
        'tokenizer = AutoTokenizer.from_pretrained("MODEL")',
    ]
    if not is_adapter:
        lines.append(f'model = {auto}.from_pretrained("MODEL")')
    elif not card.source.has_grown:
        lines.append(f'model = PeftModel.from_pretrained({base}, "MODEL")')
    else:
        resize = "base.resize_token_embeddings(len(tokenizer))"
        lines += [f"base = {base}", resize, 'model = PeftModel.from_pretrained(base, "MODEL")']
    if card.uses_template:
        answer = ', {"role": "assistant", "content": "Hi!"}' * bool(scalars)
        lines += [
            f'messages = [{{"role": "user", "content": "Hello"}}{answer}]',
            f"inputs = tokenizer.apply_chat_template(messages, add_generation_prompt={not scalars}, "
            'return_tensors="pt")',
        ]
    else:
        lines.append('inputs = tokenizer("Once upon a time", return_tensors="pt")')
    shown = "model(**inputs).logits" if scalars else "tokenizer.decode(model.generate(**inputs, max_new_tokens=32)[0])"
    if scalars and card.state.settings["model"].get("use_avg_pool"):
        lines.append("states = model(**inputs, output_hidden_states=True).hidden_states[-1]")
        lines.append("# It was trained on the mean of all tokens' scores. Transformers' logits are the last token's.")
        shown = "model.score(states).mean(1)"
    if card.score_bias:
        lines.append(f"bias = torch.tensor({list(card.score_bias)})  # score.bias, which Transformers does not load")
        shown += " + bias"
    return "\n".join([*lines, f"print({shown})\n"])


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _fence_for(text: str, shortest: int) -> str:
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """Format any text as inline Markdown code."""
    fence, space = _fence_for(text, 1), " " * ("`" in text)
    return f"{fence}{space}{_one_line(text)}{space}{fence}"


def _fenced(language: str, text: str) -> str:
    return f"{_fence_for(text, 3)}{language}\n{text}{_fence_for(text, 3)}"
