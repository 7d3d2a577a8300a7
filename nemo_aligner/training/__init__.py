"""The one loop: steps, validation, checkpoints, the time limit, metrics and progress."""
