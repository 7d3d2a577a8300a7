"""Telling whether two processes mean the same by a token id."""

import hashlib
import json
from typing import Any


def vocabulary_hash(tokenizer: Any) -> str:
    return hashlib.sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest()
