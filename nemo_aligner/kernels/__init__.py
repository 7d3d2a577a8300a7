"""The operations that decide speed and memory."""
