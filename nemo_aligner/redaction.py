"""Removes secrets and control codes from messages, and secrets from saved settings."""

import os
import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "(hidden)"
"""The text that replaces a secret."""

_SECRET_NAME = re.compile(
    r"secret|passw|credential|authoriz|cookie|(token|(?<!label_)key|(?<![a-z])auth)(\.|$)",
    re.IGNORECASE,
)
# Data settings name columns and template variables, so `label_key` or `bos_token` there is not a secret.
_DATA_KEY = re.compile(r"(model\.)?data\.")
# Any of wandb's other options may hold a credential, under a name that the user chooses.
_WANDB_SECRET = re.compile(
    r"exp_manager\.wandb_logger_kwargs"
    r"(?!\.(project|name|entity|group|job_type|tags|notes|id|version|mode|resume|prefix|dir|save_dir|log_model)$)"
)
_URL = re.compile(r"(?P<scheme>\w://)(?P<login>[^/\s]*@|[^/\s]*:(?!\d+/)\S*@)?(?P<place>[^?\s]*)(?P<query>\?\S*)?")
_ASSIGNMENT = re.compile(r"(?P<key>\b[a-z_]+(?:\.\w+)+)=(?P<value>'[^']*'|\"[^\"]*\"|[^\s'\"]+)")
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SHORTEST_SECRET = 8
_LONGEST_LINE = 1600


def without_secrets(value: Any, key: str = "") -> Any:
    """A copy of the settings, or of one key's value, that is safe to store and to show."""
    if isinstance(value, Mapping):
        return {name: without_secrets(each, f"{key}.{name}".lstrip(".")) for name, each in value.items()}
    if isinstance(value, list):
        return [without_secrets(each, key) for each in value]
    if value is not None and not isinstance(value, bool | float) and _is_secret(key):
        return HIDDEN
    return _hide_in_text(value) if isinstance(value, str) and not _DATA_KEY.match(key) else value


def secrets_in(value: Any, key: str = "") -> list[str]:
    """The secret values in the settings, so that they can be removed from other libraries' messages."""
    if isinstance(value, Mapping):
        return [x for name, each in value.items() for x in secrets_in(each, f"{key}.{name}".lstrip("."))]
    if isinstance(value, list):
        return [x for each in value for x in secrets_in(each, key)]
    return [str(value)] if value != "" and without_secrets(value, key) == HIDDEN else []


def presentable(message: str) -> str:
    """Make a message safe to display: hide secrets, escape control codes and shorten very long lines."""
    message = _ASSIGNMENT.sub(
        lambda found: f"{found['key']}={HIDDEN}" if _is_secret(found["key"]) else found[0], message
    )
    message = with_codes_escaped(_hide_in_text(message))
    half = _LONGEST_LINE // 2
    return "\n".join(x if len(x) <= _LONGEST_LINE else f"{x[:half]} [...] {x[-half:]}" for x in message.split("\n"))


def with_codes_escaped(text: str) -> str:
    """The text with every control code but tabs and line feeds written out, so that no terminal obeys it."""
    return _CONTROL_CODE.sub(lambda code: ascii(code[0])[1:-1], text)


def _is_secret(key: str) -> bool:
    return bool(_SECRET_NAME.search(key) or _WANDB_SECRET.match(key)) and not _DATA_KEY.match(key)


def _hide_in_text(text: str) -> str:
    """Hide the login and query of each URL, and the values of environment variables such as `HF_TOKEN`."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and value in text and _SECRET_NAME.search(name) and not os.path.exists(value):
            text = text.replace(value, HIDDEN)

    def hide(url: re.Match[str]) -> str:
        return url["scheme"] + f"{HIDDEN}@" * bool(url["login"]) + url["place"] + f"?{HIDDEN}" * bool(url["query"])

    return _URL.sub(hide, text)
