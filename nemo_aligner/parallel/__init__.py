"""Ranks: starting them, grouping them, and what they say to each other."""
