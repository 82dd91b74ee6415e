"""Rewrite the table of keys in config.md from the fields in `trainer/config/`. Run it with `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainer.config import KEYS

PAGE = Path(__file__).with_name("config.md")
START, END = "<!-- `make docs` writes this table from trainer/config/ -->\n", "<!-- end -->\n"


def written(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def rows() -> Iterator[str]:
    for name, key in KEYS.items():
        if not key.description:  # It is a section.
            continue
        in_data = name.replace("eval.", "data.")
        meaning = f"The same as `{in_data}`" if in_data != name and in_data in KEYS else key.description
        if key.choices:
            meaning += f" ({', '.join(map(written, key.choices))})"
        entries = (
            {f"{name}.{leaf}": item for leaf, item in key.default.items()} if isinstance(key.default, dict) else {}
        )
        defaults = entries or {name.replace("*", "N"): key.default}
        yield f"| {', '.join(map(written, defaults))} | {', '.join(map(written, defaults.values()))} | {meaning} |\n"


def page() -> str:
    """Give the page as it should be."""
    before, rest = PAGE.read_text(encoding="utf-8").split(START)
    table = "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows())
    return f"{before}{START}\n{table}\n{END}{rest.split(END)[1]}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
