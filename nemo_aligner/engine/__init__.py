"""Runs a model on a mesh. Policy, reference, critic and reward model are all engines."""
