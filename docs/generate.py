"""Write the reference pages that the code defines. Run `make docs`."""

import inspect
import json
from pathlib import Path

from cyclopts import App, Argument

from deployments.cli import app as deploy_app
from sperm_core.base.columns import columns_of
from sperm_core.settings import Settings
from spermflow.cli.main import app as main_app
from spermflow.console.words import TERMS, term
from tasks.store.tables import DERIVED_TABLES, TABLES

_NOTICE = "<!-- Written by docs/generate.py. Change the code, then run `make docs`. -->"
_UNITS = {
    "_per_um": "1/µm",
    "um_per_px": "µm/px",
    "_um2": "µm²",
    "_um": "µm",
    "_px": "px",
    "_deg": "°",
}
_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    tuple[str, ...]: "list of text",
    tuple[float, ...]: "list of numbers",
    dict[str, str]: "map of text to text",
    dict[str, int]: "map of text to integer",
}
_KINDS_OF_TERM = {
    "figure": ("Figures", "[Grading](../grading.md) says how each is counted."),
    "basis": (
        "What stands behind a figure",
        "The report compares only a calibrated or reviewed figure with the WHO's reference limit.",
    ),
    "standing": ("Notes in the report", "The report works these out. They are in no table."),
    "sample": ("Sample flags", "These are about the slides of one sample, taken together."),
    "slide": ("Slide flags", "Read these before you use a slide's figures."),
    "field": ("Field flags", "These are about one image."),
    "sperm": ("Sperm flags", "These say why a measurement is missing, or why it is in doubt."),
    "ungraded": (
        "Ungraded reasons",
        "A sperm that was not graded has one of these as its `ungraded_reason`. A slide's\n"
        "`ungraded_counts` counts them, except for `duplicate`.",
    ),
    "defect": ("Defects", "[Grading](../grading.md) has the rule for each."),
}


def columns_page() -> str:
    lines = [
        _NOTICE,
        "# Columns",
        "",
        "What was not measured is null, never 0 or NaN. Pixel coordinates are those of the image",
        "as a viewer shows it. [Measuring](../research/measuring.md) and [grading](../grading.md)",
        "give the methods. [Flags](flags.md) lists the values of `flags` and `ungraded_reason`.",
        "In rows that an earlier release published, each column that was added since is null.",
    ]
    tables = dict(reversed(TABLES.items())) | DERIVED_TABLES
    for table, records in tables.items():
        lines += ["", f"## `{table}`", "", "| Column | Type | Unit | Definition | Null when |"]
        lines.append("|---|---|---|---|---|")
        for column in (column for record in records for column in columns_of(record)):
            unit = next((unit for end, unit in _UNITS.items() if column.name.endswith(end)), "")
            unit = "%" if column.name.startswith("percent_") else unit
            cells = _TYPES[column.type], unit, column.definition, column.null_when or "never"
            lines.append(_row(f"`{column.name}`", *cells))
    return "\n".join(lines) + "\n"


def flags_page() -> str:
    lines = [
        _NOTICE,
        "# Figures, flags and defects",
        "",
        "The report uses these same words. A flag is a warning about a slide, a field or a sperm.",
        "The [tables](columns.md) hold the names in their `flags` columns.",
    ]
    for kind, (heading, introduction) in _KINDS_OF_TERM.items():
        has_action = any(entry.action for entry in TERMS[kind].values())
        titles = ["Name", "In the report", "Meaning", *(["What to do"] if has_action else [])]
        lines += ["", f"## {heading}", "", introduction, ""]
        lines += [_row(*titles), "|---" * len(titles) + "|"]
        for name in TERMS[kind]:
            entry = term(kind, name)
            lines.append(
                _row(*(f"`{name}`", entry.title, entry.meaning, entry.action)[: len(titles)])
            )
    return "\n".join(lines) + "\n"


def settings_page() -> str:
    lines = [
        _NOTICE,
        "# Settings",
        "",
        "Give settings with `--set stage.key=value`, or in a TOML file with `--config FILE`.",
        "If both give the same key, `--set` wins.",
        "",
        "```toml",
        "[grade]",
        'stain = "papanicolaou"',
        "acrosome_min_fraction = 0.35",
        "```",
        "",
        "A store remembers its settings, and later runs inherit them. To go back to a default,",
        "set it like any other value. Changing a setting needs `--replace`. Its stage and all",
        "later stages are then computed again.",
    ]
    for stage, section in Settings():
        lines += ["", f"## `{stage}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in type(section).model_fields.items():
            value = getattr(section, key)
            default = json.dumps("auto" if value is None else value)
            lines.append(_row(f"`{key}`", f"`{default}`", field.description or ""))
    return "\n".join(lines) + "\n"


def commands_page() -> str:
    lines = [
        _NOTICE,
        "# Commands",
        "",
        "Add `--help` to any command to see this in the terminal.",
        "[Running](../lab/running.md#exit-status) explains the exit statuses.",
    ]
    for app in (main_app, deploy_app):
        for verb in app:
            if not verb.startswith("-"):
                lines += _command(f"{app.name[0]} {verb}", app[verb])
    return "\n".join(lines) + "\n"


def _command(name: str, command: App) -> list[str]:
    description = inspect.cleandoc(command.help).split("\nParameters\n")[0].strip()
    lines = ["", f"## `{name}`", "", description, "", "| Option | Default | Meaning |"]
    lines.append("|---|---|---|")
    for argument in command.assemble_argument_collection(parse_docstring=True):
        lines.append(_row(f"`{argument.name}`", _default(argument), _meaning(argument)))
    return lines


def _default(argument: Argument) -> str:
    if argument.required:
        variables = argument.parameter.env_var
        return f"`${variables[0]}`" if variables else "required"
    default = argument.field_info.default
    return "" if argument.is_flag() or default in (None, "") else f"`{default}`"


def _meaning(argument: Argument) -> str:
    meaning = argument.parameter.help or ""
    if choices := argument.get_choices():
        meaning += " Choices: " + ", ".join(f"`{choice}`" for choice in choices) + "."
    return meaning


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


PAGES = {
    "reference/columns.md": columns_page,
    "reference/commands.md": commands_page,
    "reference/flags.md": flags_page,
    "reference/settings.md": settings_page,
}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parent / name).write_text(page(), "utf-8")
