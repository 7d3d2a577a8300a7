"""The Megatron-Core engine. Only `limits` can be imported without the `megatron` extra."""
