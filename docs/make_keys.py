"""Print docs/keys.md from the settings classes. Run by `make docs`."""

import json
from functools import reduce
from typing import Any

from nemo_aligner.algorithms.ppo_settings import PPOSettings
from nemo_aligner.algorithms.rm import RMSettings
from nemo_aligner.algorithms.sft import SFTSettings
from nemo_aligner.config.load import load_settings
from nemo_aligner.config.settings import Settings, fields
from nemo_aligner.inference import GenerateSettings, ScoreSettings

SCHEMAS = {
    "sft": SFTSettings,
    "rm": RMSettings,
    "ppo": PPOSettings,
    "generate": GenerateSettings,
    "score": ScoreSettings,
}
Entry = tuple[str, str]


def entries(command: str, schema: type[Settings]) -> dict[str, Entry]:
    """Each key's default, with the base config applied, and its description."""
    settings = load_settings(schema, getattr(schema, "base_config", None), [])
    found = {}
    for key, field in fields(schema):
        if field.description:
            value: Any = reduce(lambda section, name: getattr(section, name, None), key.split("."), settings)
            found[key.replace(f"trainer.{command}.", "trainer.<a>.")] = (
                json.dumps(value, default=str),
                field.description,
            )
    return found


def table(title: str, rows: dict[str, Entry]) -> str:
    cells = [(f"`{key}`", f"`{default}`", " ".join(text.split())) for key, (default, text) in rows.items()]
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in cells]
    return "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|", *lines])


def page() -> str:
    by_command = {command: entries(command, schema) for command, schema in SCHEMAS.items()}
    shared = {key: entry for key, entry in by_command["sft"].items() if key in by_command["rm"]}
    sections = [
        "# Keys\n\nGenerated from the settings by `make docs`. `<a>` is the command's name. A command's table has its "
        "own keys, and the shared ones whose default differs. `critic.*` also takes `model`'s layout, batch and "
        "`optim` keys. `generate` and `score` also take the layout keys, `model.data.*`, `trainer.devices` and "
        "`trainer.precision`.",
        table("Training", shared),
    ]
    for command, rows in by_command.items():
        inherited = {**shared, **{key.replace("model.", "critic.", 1): entry for key, entry in shared.items()}}
        own = {
            key: entry for key, entry in rows.items() if inherited.get(key) != entry and "critic.optim.sched" not in key
        }
        sections.append(table(f"`{command}`", own))
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(page())
