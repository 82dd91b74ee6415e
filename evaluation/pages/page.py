"""Write a page as one HTML file that needs no network. All text is escaped.

Each kind of page has a template, which orders its sections and explains them. The code supplies their content.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from evaluation.files.writing import atomic_writer, check_replaceable, is_page
from evaluation.pages.samples import clip, transcript_text


@dataclass(frozen=True)
class Tile:
    """A headline metric."""

    label: str
    value: str
    detail: str = ""
    tone: str = ""  # The tones "better" and "worse" colour the detail.


@dataclass(frozen=True)
class Table:
    """A table of text. A page leaves out a table that has no rows, and fills short rows with empty cells."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    folded: bool = False  # A folded table is closed until its title is clicked.


def write_page(path: Path, template: str, refresh: float | None = None, **content: Any) -> Path:
    """Fill the template with `content`. With `refresh`, a browser reloads the page after so many seconds.

    Every page has a `title`, a line of `facts` under it, and `warnings` in boxes below them.
    """
    check_replaceable({path: is_page}, "move that file away")
    html = _templates().get_template(template).render(refresh=refresh and math.ceil(refresh), **content)
    with atomic_writer(path, shared=True) as file:
        file.write(html)
    return path


@cache
def _templates() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader("evaluation.pages")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters |= {"clip": clip, "transcript": transcript_text}
    return jinja
