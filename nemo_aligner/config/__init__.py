"""YAML and overrides to typed settings. Hydra and OmegaConf stop here."""
