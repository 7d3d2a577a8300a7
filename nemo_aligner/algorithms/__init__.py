"""One short file each: which models it needs, how it collects a batch, which loss it applies."""
