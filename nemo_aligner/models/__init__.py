"""One configurable GPT decoder, and its translation to and from Hugging Face checkpoints."""
