"""Where servers are, and how patient a client is."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from nemo_aligner.config.settings import Settings, Timeout
from nemo_aligner.errors import InputError

TOKEN_VARIABLE = "NEMO_ALIGNER_TOKEN"
REWARD_PORT, CRITIC_PORT, GENERATION_PORT = 5555, 5556, 8000

Port = Annotated[int, Field(ge=1, le=65535)]


def read_token(file: str | None, key: str, variable: str = TOKEN_VARIABLE) -> str | None:
    """From the file, or else the environment. It is never a setting, since settings are logged and saved."""
    try:
        token = Path(file).expanduser().read_text("utf-8-sig") if file else os.environ.get(variable, "")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{key}: cannot read {file} ({getattr(error, 'strerror', None) or error})") from None
    token = token.strip()
    if (file and not token) or not all("!" <= character <= "~" for character in token):
        raise InputError(f"{file or variable} must hold one token, of ASCII characters without spaces")
    return token or None


class ClientSettings(Settings):
    token_file: str | None = None
    """Holds the servers' token. Unset: the environment variable `NEMO_ALIGNER_TOKEN`, if set."""
    startup_timeout: NonNegativeFloat = 60.0
    """Seconds to wait for a server to come up."""
    timeout: Timeout = 900.0
    """Seconds to wait for one reply."""
    retry_seconds: NonNegativeFloat = 10.0
    """How long a request is repeated after a lost connection or a full queue."""
    rows_per_request: PositiveInt = 256
    """More rows are sent as several requests."""
    requests_in_flight: PositiveInt = 4
    """To one server at a time."""
    same_tokenizer: bool = True
    """Refuse a reward server whose tokenizer is not the policy's. With false, it reads the text with its own."""


class Address(Settings):
    ip: str | None = None
    """Unset: `localhost`, if the port is set."""
    port: Port | None = None
    """Unset: 5555 for a reward server and 5556 for a critic, if `ip` is set."""

    @property
    def is_set(self) -> bool:
        return self.ip is not None or self.port is not None

    def url(self, default_port: int) -> str:
        return http_url(self.ip or "localhost", self.port or default_port)


def http_url(host: str, port: int) -> str:
    return f"http://[{host.strip('[]')}]:{port}" if host.count(":") > 1 else f"http://{host}:{port}"


class CriticModelNames(Settings):
    train: str = "critic_train"
    """On the server."""
    infer: str = "critic_infer"
    """On the server."""
    save: str = "critic_save"
    """On the server."""


class CriticAddress(Address):
    name: CriticModelNames = CriticModelNames()
