"""Adapters and training checkpoints, presented as whole models. `models/opening.py` recognises them."""
