"""Samples to packed micro-batches, and per-target outputs back."""
