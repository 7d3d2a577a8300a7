"""Trains every method on a pretrained model, and measures it on held-out data. See docs/methods/results.md."""
