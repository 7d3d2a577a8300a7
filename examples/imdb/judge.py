"""Rate the output of `nemo-aligner generate` with models that took no part in training, through Transformers alone."""

import argparse
import json
import statistics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READER = "openai-community/gpt2"


def mean_and_error(values: list[float]) -> str:
    return f"{statistics.fmean(values):.3f} +- {statistics.stdev(values) / len(values) ** 0.5:.3f}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    judge = pipeline("text-classification", JUDGE, top_k=None)
    reader, tokenizer = AutoModelForCausalLM.from_pretrained(READER), AutoTokenizer.from_pretrained(READER)

    def positive(texts: list[str]) -> list[float]:
        return [next(s["score"] for s in scores if s["label"] == "POSITIVE") for scores in judge(texts)]

    for file in parser.parse_args().files:
        rows = [json.loads(line) for line in file.read_text().splitlines()]
        texts = [row["prompt"] + row["response"] for row in rows]
        encoded = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
        losses = torch.stack([reader(ids, labels=ids).loss for ids in encoded])
        print(f"{file}: {len(rows)} continuations")
        print(f"  P(positive), continuation alone: {mean_and_error(positive([row['response'] for row in rows]))}")
        print(f"  P(positive), with its prompt:    {mean_and_error(positive(texts))}")
        print(f"  perplexity under GPT-2:          {losses.mean().exp():.1f}")
        for row in rows[:5]:
            print(f"  [{row['prompt']}]{row['response']!r}")


if __name__ == "__main__":
    main()
