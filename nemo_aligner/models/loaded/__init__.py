"""Models and tokenizers that a caller has loaded: saving them as folders for a run, and updating them after it."""
