"""`.nemo` archives and Megatron checkpoints, read and written with neither NeMo nor megatron-core."""
