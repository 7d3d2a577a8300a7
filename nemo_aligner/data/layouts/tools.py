"""Tool calls and tool definitions, in the form that Transformers' chat templates take."""

from collections.abc import Mapping
from typing import Any

from nemo_aligner.data.layouts.values import entries, objects, string, structure
from nemo_aligner.data.records import Row, Tools


def calls(row: Row, value: Any, what: str, is_padded: bool) -> list[dict[str, Any]]:
    """A table pads each call with the arguments of all others, as nulls. Elsewhere a null argument is meant."""
    found = []
    for item in objects(row, value, f"the tool calls of {what}"):
        call = entries(row, item, what)
        function = entries(row, call["function"], what) if isinstance(call.get("function"), Mapping) else call
        name = string(row, function.get("name"), f"the name of a tool call in {what}")
        given = function.get("arguments", function.get("parameters"))
        given = _without_nulls(given) if is_padded else given
        arguments = structure(row, given or {}, f"the arguments of {name!r} in {what}")
        if not isinstance(arguments, Mapping):
            raise row.error(f"the arguments of {name!r} in {what} must be an object, but are {arguments!r:.60}")
        identity = {"id": string(row, call["id"], f"a call's id in {what}")} if "id" in call else {}
        found.append({**identity, "type": "function", "function": {"name": name, "arguments": _text(row, arguments)}})
    return found


def definitions(row: Row) -> Tools | None:
    if not (value := row.fields.get("tools")):
        return None
    tools = objects(row, value, "'tools'")
    if not isinstance(value, str) and _without_nulls(tools, but="default") != tools:  # a schema has no other null
        tools = _without_nulls(tools)
    return [
        _text(row, tool if "function" in tool else {"type": "function", "function": tool}) for tool in tools
    ] or None


def _without_nulls(value: Any, but: str | None = None) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(each, but) for key, each in value.items() if each is not None or key == but}
    return [_without_nulls(each, but) for each in value] if isinstance(value, list | tuple) else value


def _text(row: Row, value: Any) -> Any:
    """A copy in which all that is not a number, a boolean or null has been checked to be text."""
    if isinstance(value, Mapping):
        return {string(row, key, "a tool's key"): _text(row, each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_text(row, each) for each in value]
    return value if isinstance(value, int | float | None) else string(row, value, "a tool's value")
