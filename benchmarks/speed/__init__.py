"""nemo_aligner beside TRL and Transformers: `python -m benchmarks.speed --help`."""
