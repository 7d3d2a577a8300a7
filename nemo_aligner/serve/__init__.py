"""Servers for the reward model, the critic and generation. They need the `serve` extra."""
