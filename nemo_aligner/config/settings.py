"""The base of every settings class, and validation with messages that name the key."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from nemo_aligner.config.trl_names import TRL_NAMES
from nemo_aligner.errors import InputError

Proportion = Annotated[float, Field(ge=0, le=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
# In seconds. A huge number is meant as no limit, but overflows timers such as poll's, so it is lowered to 23 days.
Timeout = Annotated[float, Field(gt=0), AfterValidator(lambda seconds: min(seconds, 2e6))]


class Settings(BaseModel):
    """A section of the configuration. A field's docstring is its entry in the key reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    def unused(self) -> Iterable[str]:
        """The keys and sections here that have no effect, given the other values. Setting one logs a warning."""
        return ()


class CommandSettings(Settings):
    """The root of one command's settings."""

    base_config: ClassVar[str | None] = None
    """A file in the package's `conf/` with the command's own defaults."""
    aliases: ClassVar[tuple[tuple[str, str], ...]] = ()
    """(pattern, our key) pairs that give this command's keys other names, besides those in `legacy.py`."""
    idle_keys: ClassVar[tuple[str, ...]] = ()
    """Patterns of NeMo-Aligner's keys that have no effect on this command, besides those in `legacy.py`."""

    @classmethod
    def base_values(cls) -> dict[str, Any]:
        """Defaults by dotted key, for a command that has no `base_config`."""
        return {}


S = TypeVar("S", bound=Settings)


def leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten a nested mapping into (dotted key, value) pairs."""
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def fields(schema: type[Settings], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every key of `schema` with its pydantic field, sections before their contents."""
    for name, field in schema.model_fields.items():
        yield prefix + name, field
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, Settings):
                yield from fields(option, f"{prefix}{name}.")


def unused_keys(settings: Settings, prefix: str = "") -> Iterator[str]:
    yield from (prefix + key for key in settings.unused())
    for name, value in settings:
        if isinstance(value, Settings):
            yield from unused_keys(value, f"{prefix}{name}.")


def advice_for_trl(name: str, schema: type[Settings]) -> str:
    """What to write for one of `TRL_NAMES`, in the command that has this schema."""
    hint, known = TRL_NAMES[name], dict(fields(schema))
    options = hint.keys.replace("<a>", getattr(schema, "section", "inference")).split()
    # An entry of a mapping, such as `data_prefix.train`, is not a field.
    ours = [x for x in options if {x.partition("=")[0], x.removesuffix(".train")} & known.keys()]
    if options and not ours:
        return "That is TRL's name for a setting that this command does not have."
    return " ".join(["That is TRL's name.", *(f"Did you mean '{key}'?" for key in ours[:1]), hint.note]).strip()


def unknown_key(key: str, schema: type[Settings]) -> InputError:
    known, (section, _, name) = dict(fields(schema)), key.rpartition(".")
    # Under a section, a name that we use too is more likely one of our keys in the wrong place.
    if name in TRL_NAMES and not (section and any(each.endswith(f".{name}") for each in known)):
        return InputError(f"unknown key '{key}'. {advice_for_trl(name, schema)}")

    def likeness(ours: str) -> float:
        whole = difflib.SequenceMatcher(None, key, ours).ratio()
        return whole + difflib.SequenceMatcher(None, name, ours.rpartition(".")[2]).ratio()

    return InputError(f"unknown key '{key}'. Did you mean '{max(known, key=likeness)}'?")


def validate(schema: type[S], tree: Mapping[str, Any]) -> S:
    try:
        return schema.model_validate(tree)
    except ValidationError as failure:
        errors = failure.errors()
    error = next((each for each in errors if each["type"] == "extra_forbidden"), errors[0])
    path = [str(part) for part in error["loc"]]
    if error["type"] == "extra_forbidden":
        typed = dict(leaves({".".join(path): error["input"]}))
        raise unknown_key(next(iter(typed), ".".join(path)), schema)
    known = dict(fields(schema))
    while path and ".".join(path) not in known:  # pydantic appends list indices and the branch of a union
        path.pop()
    key, reason = ".".join(path), error["msg"].removeprefix("Value error, ")
    if error["type"] == "model_type":
        raise InputError(f"{key} is a section, not a value; set the keys under it, as in {key}.KEY=VALUE")
    if isinstance(error["input"], Mapping):
        raise InputError(f"{key}: {reason}" if key else reason)
    raise InputError(f"{key}={error['input']!r}: {reason[0].lower()}{reason[1:]}")
