"""The keys that each command's `--help` lists.

They are text, since reading the settings classes would import torch. A test compares them with those classes.
"""

from nemo_aligner.cli.table import COMMANDS

# Key -> its usual default and its meaning. <a> is the command's section, or `inference` if it trains nothing.
_KEYS = {
    "model.optim.lr": ("null", "peak learning rate; null: by method and model size"),
    "model.global_batch_size": ("16", "rows, pairs or responses in one update"),
    "trainer.max_epochs": ("null", "passes over the data; null: 1, unless max_steps is set"),
    "trainer.max_steps": ("-1", "steps to train for; -1: no limit"),
    "trainer.<a>.val_check_interval": ("100", "steps between validations and checkpoints"),
    "model.encoder_seq_length": ("4096", "most tokens in a sequence"),
    "model.peft.peft_scheme": ("none", "lora trains adapters, and freezes the model"),
    "model.peft.lora_tuning.adapter_dim": ("32", "the LoRA rank"),
    "model.data.validation_share": ("0.0", "share of the rows to hold out, without --val"),
    "model.data.chat_template": ("null", "a Jinja file or a model; null: the model's own"),
    "model.data.chat_template_kwargs": ("{}", "template variables, as {enable_thinking:false}"),
    "model.data.apply_chat_template": ("auto", "true also templates plain strings"),
    "model.data.columns": ("{}", "our names for the file's fields, as {prompt:Question}"),
    "model.data.encoding": ("utf-8", "of JSON, CSV and TSV files"),
    "model.data.table_quotes": ("true", "false takes quotes in CSV and TSV as text"),
    "model.data.max_row_mib": ("64.0", "a larger row is refused"),
    "model.micro_batch_tokens": ("null", "most tokens in a pass; lower it to save memory"),
    "model.tensor_model_parallel_size": ("1", "ranks that each layer is split over"),
    "model.pipeline_model_parallel_size": ("1", "ranks that the layers are divided among"),
    "model.seed": ("1234", "seed of the data order and of sampling"),
    "trainer.precision": ("null", "bf16 or 32; null: bf16 on a GPU that has it"),
    "model.reward_model_type": ("null", "binary_ranking or regression; null: by the rows"),
    "model.regression.attribute_weights": ("null", "weights that combine attributes into one reward"),
    "model.<a>.ref_policy_kl_penalty": ("0.2", "beta: higher stays nearer the reference model"),
    "model.<a>.preference_loss": ("dpo", "the loss, such as dpo, ipo, simpo or orpo"),
    "model.<a>.undesirable_loss_weight": ("1.0", "weight of the answers that are marked bad"),
    "trainer.<a>.max_iterations": ("3", "rounds, each with a new reference model"),
    "model.<a>.on_policy": ("false", "train on the student's own responses"),
    "model.<a>.kd_loss": ("fwd_kl", "direction of the KL: fwd_kl or bwd_kl"),
    "model.<a>.num_rollout_samples": ("8", "prompts in each step"),
    "model.<a>.num_rollouts_per_prompt": ("8", "responses to each prompt"),
    "model.<a>.length_params.max_length": ("null", "most new tokens; null: half the context (eval: at most 256)"),
    "model.<a>.sampling_params.temperature": ("1.0", "sampling temperature"),
    "model.<a>.sampling_params.top_p": ("1.0", "sample from the likeliest tokens up to this mass"),
    "model.<a>.sampling_params.use_greedy": ("false", "always take the likeliest token"),
    "model.<a>.tools": ("[]", "functions that the model may call, as [file.py:name]"),
    "model.<a>.backend": ("null", "the sampler: builtin, vllm or tensorrt_llm"),
    "model.<a>.kl_penalty": ("0.0", "beta: weight of the KL to the start model"),
    "model.<a>.loss_type": ("null", "the objective, by TRL's name; null: dapo"),
    "trainer.<a>.initial_policy_kl_penalty": ("0.01", "weight of the KL to the start model"),
    "critic.optim.lr": ("null", "the critic's learning rate; null: by model size"),
    "model.<a>.mu_peak": ("0.1", "weight of the expert's loss after the warm-up"),
    "model.<a>.mu_valley": ("0.1", "that weight after the decay, or throughout without one"),
    "model.<a>.top_n_rollouts": ("1", "best responses to each prompt to train on"),
    "reward.label": ("null", "the label of a classifier whose logit is the reward"),
    "reward.batch_size": ("16", "texts in one pass of a classifier"),
    "reward.judge.url": ("null", "the judge's OpenAI-style server"),
    "reward.judge.model": ("null", "the judge's name on that server"),
    "reward.judge.rubric": ("null", "what the judge is asked to look for"),
    "eval.max_rows": ("null", "use only the first rows; null: all"),
    "eval.num_responses": ("1", "responses to sample for each row; 0: none"),
    "top_k": ("100", "likeliest tokens to store at each position"),
    "start_from_idx": ("0", "the first row to use"),
    "end_at_idx": ("null", "the last row to use; null: the file's last"),
    "steerlm2.num_responses": ("8", "responses to each prompt"),
    "steerlm2.attribute_std": ("1.0", "deviation of a rating around its prediction"),
    "remote.token_file": ("null", "a file with the server's access token"),
    "remote.timeout": ("900.0", "seconds to wait for a server's answer"),
    "inference.token_file": ("null", "a file with the token that clients must send"),
    "inference.max_rows": ("4096", "most sequences in one request"),
    "inference.backend": ("builtin", "the sampler: builtin or tensorrt_llm"),
    "inference.rollout_micro_batch_size": ("64", "responses that are sampled at once"),
}

_RUN = "model.optim.lr trainer.max_steps model.peft.peft_scheme"
_OFFLINE = f"{_RUN} trainer.max_epochs model.global_batch_size model.encoder_seq_length trainer.<a>.val_check_interval"
_HELD_OUT = f"{_OFFLINE} model.data.validation_share"
_SAMPLING = "model.<a>.length_params.max_length model.<a>.sampling_params.temperature"
_ONLINE = f"{_RUN} trainer.<a>.val_check_interval=10 {_SAMPLING} model.<a>.num_rollout_samples"
_GROUPS_OF_4 = f"{_ONLINE}=16 model.<a>.num_rollouts_per_prompt=4 model.<a>.backend"
_MODEL = "trainer.precision model.tensor_model_parallel_size"
_LAYOUT = f"{_MODEL} model.pipeline_model_parallel_size model.micro_batch_tokens"
_TEMPLATE = "model.data.chat_template model.data.chat_template_kwargs"
_GENERATION = f"{_SAMPLING} model.<a>.sampling_params.use_greedy model.seed model.data.chat_template_kwargs {_MODEL}"
_FILES = "model.data.columns model.data.encoding model.data.table_quotes model.data.max_row_mib"
_SERVER = f"inference.token_file inference.max_rows {_LAYOUT} model.encoder_seq_length"

COMMON_KEYS = {
    "sft": f"{_HELD_OUT} model.peft.lora_tuning.adapter_dim model.data.chat_template",
    "rm": f"{_HELD_OUT} model.reward_model_type model.regression.attribute_weights",
    "dpo": f"{_HELD_OUT} model.<a>.ref_policy_kl_penalty model.<a>.preference_loss",
    "kto": f"{_HELD_OUT} model.<a>.ref_policy_kl_penalty model.<a>.undesirable_loss_weight",
    "spin": f"{_OFFLINE} model.<a>.ref_policy_kl_penalty trainer.<a>.max_iterations model.<a>.length_params.max_length",
    "steerlm2": f"{_HELD_OUT} model.peft.lora_tuning.adapter_dim model.micro_batch_tokens",
    "distill": f"{_HELD_OUT} model.<a>.on_policy model.<a>.kd_loss",
    "ppo": f"{_ONLINE}=32 model.global_batch_size trainer.<a>.initial_policy_kl_penalty critic.optim.lr",
    "grpo": f"{_ONLINE} model.<a>.num_rollouts_per_prompt model.<a>.kl_penalty model.<a>.loss_type",
    "chord": f"{_ONLINE} model.<a>.num_rollouts_per_prompt model.<a>.mu_peak model.<a>.mu_valley",
    "reinforce": f"{_GROUPS_OF_4} trainer.<a>.initial_policy_kl_penalty",
    "rs": f"{_GROUPS_OF_4} model.<a>.top_n_rollouts",
    "generate": f"{_GENERATION} model.<a>.sampling_params.top_p model.<a>.tools model.data.apply_chat_template",
    "chat": f"{_SAMPLING} model.<a>.sampling_params.use_greedy model.<a>.sampling_params.top_p model.<a>.tools "
    f"{_TEMPLATE} model.seed model.encoder_seq_length trainer.precision",
    "score": f"reward.label reward.batch_size reward.judge.url reward.judge.model reward.judge.rubric {_MODEL} "
    "model.regression.attribute_weights model.data.columns remote.token_file",
    "eval": f"eval.max_rows eval.num_responses {_GENERATION} reward.label",
    "topk": f"top_k start_from_idx end_at_idx model.encoder_seq_length {_TEMPLATE} {_LAYOUT}",
    "serve reward": f"{_SERVER}=null reward.label reward.batch_size model.regression.attribute_weights",
    "serve critic": f"{_SERVER}=null model.optim.lr model.global_batch_size model.peft.peft_scheme",
    "serve generate": f"{_SERVER} inference.backend inference.rollout_micro_batch_size model.data.chat_template",
    "steerlm regression": _FILES,
    "steerlm chat": _FILES,
    "steerlm annotate": f"{_FILES} {_LAYOUT} remote.token_file remote.timeout",
    "steerlm sample": f"steerlm2.num_responses steerlm2.attribute_std {_GENERATION} remote.token_file",
}
"""Each command's keys, with spaces between. `KEY=VALUE` gives a default that is not the usual one."""


def describe_keys(command: str) -> str:
    section = {"distill": "knowledge_distillation"}.get(command, command if COMMANDS[command].trainer else "inference")
    lines = {}
    for key, _, default in (each.partition("=") for each in COMMON_KEYS.get(command, "").split()):
        lines[f"{key.replace('<a>', section)}={default or _KEYS[key][0]}"] = _KEYS[key][1]
    table = "".join(f"  {setting:{max(map(len, lines))}}  {meaning}\n" for setting, meaning in lines.items())
    return (
        f"most used keys, with their defaults:\n{table}\n"
        "Any other argument is a Hydra override: KEY=VALUE, or GROUP=OPTION for a config\n"
        "group. The last one wins. docs/reference/keys.md lists every key."
    )
