"""A report is a list of sections, written as one HTML file that needs no network. All text is escaped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from evaluation.files.ownership import check_replaceable, is_page
from evaluation.metrics.results import atomic_writer
from evaluation.pages.browse import Shown
from evaluation.pages.plots import Chart


@dataclass(frozen=True)
class Tile:
    """A headline metric."""

    label: str
    value: str
    detail: str = ""
    tone: str = ""  # "better" or "worse" colours the detail


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    folded: bool = False  # closed until its title is clicked


@dataclass(frozen=True)
class Mark:
    """A piece of text, such as a token."""

    text: str
    tone: str = ""  # "up" or "down" colours it
    hint: str = ""  # shown under the pointer


@dataclass(frozen=True)
class Passage:
    """One text, marked in several ways side by side."""

    title: str
    lead: str
    columns: dict[str, list[Mark]]


@dataclass(frozen=True)
class Section:
    """Its parts appear in this order. A section with none is left out."""

    title: str
    note: str = ""
    tiles: Sequence[Tile] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    problems: Sequence[Shown] = ()
    passages: Sequence[Passage] = ()


def write_page(
    path: Path,
    title: str,
    sections: Sequence[Section],
    facts: Sequence[str] = (),
    warnings: Sequence[str] = (),
    refresh: float | None = None,
) -> Path:
    """Write the page, with `facts` in a line under its title and `warnings` in boxes below them.

    With `refresh`, a browser reloads it after so many seconds.
    """
    import jinja2

    check_replaceable({path: is_page}, "move that file away")
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("evaluation.pages"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filled = [part for part in sections if part.tiles or part.charts or part.tables or part.problems or part.passages]
    html = templates.get_template("page.html").render(
        title=title, sections=filled, facts=facts, warnings=warnings, refresh=refresh and math.ceil(refresh)
    )
    with atomic_writer(path, shared=True) as file:
        file.write(html.encode(errors="backslashreplace").decode())  # JSON can hold half a surrogate pair
    return path
