"""A model with random weights, and rows of random words, for a machine that can download nothing."""

import json
import math
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.speed.work import DOLLY, GSM8K, HH

# Vocabulary, width, feed-forward width, layers, heads and key-value heads. The first is Llama 3.2 1B's shape.
SHAPES = {"1b": (128256, 2048, 8192, 16, 32, 8), "tiny": (500, 64, 128, 2, 4, 2)}
SPECIAL = ["<pad>", "<start>", "<end>"]
TEMPLATE = (
    "{% for m in messages %}{{ '<start>' + m['role'] + ' ' + m['content'] + '<end>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<start>assistant ' }}{% endif %}"
)
# Each column's mean number of words, near that of the real file's tokens.
COLUMNS = {
    DOLLY: {"instruction": 15, "context": 35, "response": 65},
    HH: {"prompt": 150, "chosen": 70, "rejected": 60},
    GSM8K: {"question": 60, "answer": 110},
}


def write(folder: Path, shape: str) -> None:
    """The model and the data files, all in `folder`."""
    size, width, features, layers, heads, kv_heads = SHAPES[shape]
    names = [*SPECIAL, "user", "assistant", "."]
    words = [f"w{index}" for index in range(size - len(names))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(names + words)}, unk_token="."))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=size,
        hidden_size=width,
        intermediate_size=features,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)

    rng = random.Random(0)

    def text(mean: int) -> str:
        return " ".join(rng.choices(words, k=math.ceil(rng.lognormvariate(math.log(mean) - 0.32, 0.8))))

    for name, columns in COLUMNS.items():
        rows = ({column: text(mean) for column, mean in columns.items()} for _ in range(2000))
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
