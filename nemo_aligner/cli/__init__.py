"""Commands. Flags become config overrides."""
