"""Servers for the reward model and the critic (the `pytriton` extra), and for generation (the `serve` extra)."""
