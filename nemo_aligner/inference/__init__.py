"""Commands that turn rows into JSON lines: generating, scoring, and preparing data for SteerLM and distillation."""

from nemo_aligner.inference.generation import generate
from nemo_aligner.inference.scoring import score

__all__ = ["generate", "score"]
