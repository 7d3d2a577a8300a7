"""Print docs/reference/keys.md from the settings classes. Run by `make docs`."""

import json
from functools import reduce
from typing import Any

from nemo_aligner.cli.table import COMMANDS
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.settings import CommandSettings, fields

SCHEMAS = {name: command.schema() for name, command in COMMANDS.items()}
Entry = tuple[str, str]


def entries(schema: type[CommandSettings]) -> dict[str, Entry]:
    """Each key's default, with the base config applied, and its description."""
    settings = load_settings(schema, [])
    found = {}
    for key, field in fields(schema):
        if field.description:
            value: Any = reduce(lambda section, name: getattr(section, name, None), key.split("."), settings)
            found[key.replace(f"trainer.{getattr(schema, 'section', None)}.", "trainer.<a>.")] = (
                json.dumps(value, default=str),
                field.description,
            )
    return found


def table(title: str, rows: dict[str, Entry], note: str = "") -> str:
    cells = [(f"`{key}`", f"`{default}`", " ".join(text.split())) for key, (default, text) in rows.items()]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]
    return "\n".join(
        [f"## {title}\n", *([f"{note}\n"] if note else []), "| Key | Default | Meaning |", "|---|---|---|", *lines]
    )


def page() -> str:
    by_command = {command: entries(schema) for command, schema in SCHEMAS.items()}
    shared = {key: entry for key, entry in by_command["sft"].items() if key in by_command["rm"]}
    of_tools = {key: entry for key, entry in by_command["steerlm chat"].items() if key not in shared}
    sampling = {
        key.replace("model.inference.", "<generation>."): entry
        for key, entry in by_command["sft"].items()
        if key.startswith("model.inference.")
    }
    sections = [
        "# Keys\n\nGenerated from the settings by `make docs`. `<a>` is the command's name, or "
        "`knowledge_distillation` for `distill`. A command's table has its own keys, and the shared ones whose default "
        "differs. `critic.*` also takes `model`'s layout, batch, `optim` and `peft` keys, and `teacher.*` its "
        "layout keys.",
        table("Training", shared),
        table("Generation", sampling, "`<generation>` is `model.<a>` where a method samples, else `model.inference`."),
        table(
            "Commands that write rows",
            of_tools,
            "They also take `model.data.*` and, if they run a model, the layout keys, `trainer.devices` and "
            "`trainer.precision`.",
        ),
    ]
    for command, rows in by_command.items():
        inherited = shared | of_tools
        for role in ("critic.", "teacher."):
            inherited |= {key.replace("model.", role, 1): entry for key, entry in shared.items()}
        for section in ("model.inference", f"model.{command}"):
            inherited |= {key.replace("<generation>", section): entry for key, entry in sampling.items()}
        own = {
            key: entry for key, entry in rows.items() if inherited.get(key) != entry and "critic.optim.sched" not in key
        }
        sections += [table(f"`{command}`", own)] if own else []
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(page())
