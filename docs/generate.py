"""Write columns.md and settings.md from the code that defines them. Run `make docs`."""

import json
from pathlib import Path

from sperm_core.columns import columns_of
from sperm_core.settings import Settings
from tasks.store.tables import TABLES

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


def columns_page() -> str:
    lines = [
        _NOTICE,
        "# Columns",
        "",
        "What was not measured is null, never 0 or NaN. Pixel coordinates are those of the image",
        "as a viewer shows it. [Measuring](../measuring.md) and [grading](../grading.md) give the",
        "methods, and the flags of sperm and slides;",
        "[the store](../operations/store.md#flags) has the rest.",
    ]
    for table in reversed(TABLES):
        lines += ["", f"## `{table}`", "", "| Column | Type | Unit | Definition | Null when |"]
        lines.append("|---|---|---|---|---|")
        for column in (column for record in TABLES[table] for column in columns_of(record)):
            unit = next((unit for end, unit in _UNITS.items() if column.name.endswith(end)), "")
            unit = "%" if column.name.startswith("percent_") else unit
            cells = _TYPES[column.type], unit, column.definition, column.null_when or "never"
            lines.append(_row(f"`{column.name}`", *cells))
    return "\n".join(lines) + "\n"


def settings_page() -> str:
    lines = [
        _NOTICE,
        "# Settings",
        "",
        "Give them with `--set stage.key=value`, or with `--config FILE`. `--set` wins.",
        "",
        "```toml",
        "[grade]",
        'stain = "papanicolaou"',
        "acrosome_min_fraction = 0.35",
        "```",
        "",
        "A store remembers the settings that it was given, and later runs inherit them. To go back",
        "to a default, set it. Changing a setting needs `--replace`, and recomputes its stage and",
        "those after it.",
    ]
    for stage, section in Settings():
        lines += ["", f"## `{stage}`", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in type(section).model_fields.items():
            default = json.dumps(getattr(section, key))
            lines.append(_row(f"`{key}`", f"`{default}`", field.description or ""))
    return "\n".join(lines) + "\n"


def _row(*cells: str) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


PAGES = {"reference/columns.md": columns_page, "reference/settings.md": settings_page}

if __name__ == "__main__":
    for name, page in PAGES.items():
        (Path(__file__).parent / name).write_text(page(), "utf-8")
