"""Talking to servers: the wire formats, time-outs and retries. It needs no extra."""
