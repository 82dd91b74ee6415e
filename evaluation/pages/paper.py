"""Write a finished contest's paper/: its tables as .tex and .csv, its figures as .pdf, and a paragraph of method."""

import csv
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from evaluation.files.writing import atomic_writer, is_ours
from evaluation.metrics.names import change, mean_and_spread, span
from evaluation.pages.contest_answer import verdict_text
from evaluation.pages.contest_method import method, typed
from evaluation.pages.plots import Chart, as_pdf
from evaluation.pages.text import write_csv
from evaluation.stats.contest import METRICS, VERDICT, Contest, Family

log = logging.getLogger(__name__)

FOLDER = "paper"
SCORE_COLUMNS = ["arm", "setting", "seeds", "metric", "mean", "standard_deviation"]
PAIR_COLUMNS = [
    *("first", "second", "metric", "seeds", "difference", "low", "high", "verdict", "higher"),
    *("rematch_seeds", "rematch_difference", "rematch_low", "rematch_high"),
]
PAIR_TABLES = {"verdicts": VERDICT, "other-metrics": METRICS}  # Each of these files holds one section of the page.
CSV_COLUMNS = {"scores.csv": SCORE_COLUMNS} | {f"{name}.csv": PAIR_COLUMNS for name in PAIR_TABLES}
# These forms need no package. A brace keeps TeX from reading a character as an option of `\\`, or in a ligature.
TEX = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    **{character: f"{{{character}}}" for character in "[]*`"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "–": r"\textendash{}"},
}

Rows = list[list[Any]]


def write_paper(contest: Contest, families: Sequence[Family], figures: Mapping[str, Chart]) -> None:
    """Write every file, and remove those of an earlier design. A file that a user wrote is left as it is."""
    files: dict[str, str | Rows | Chart] = {"method.tex": tex(method(contest, families)), **_scores(contest)}
    for name, section in PAIR_TABLES.items():
        if own := [family for family in families if family.section == section]:
            files |= {f"{name}.tex": _pairs_tex(own), f"{name}.csv": [PAIR_COLUMNS, *_pair_rows(own)]}
    files |= {f"{name}.pdf": chart for name, chart in figures.items()}
    folder = contest.folder / FOLDER
    if folder.is_symlink() or folder.is_file():
        log.warning("%s is no plain folder, so the tables and figures are not written; move it away", folder)
        return
    remove_paper(contest.folder, keep=list(files))
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        path = folder / name
        if os.path.lexists(path) and not is_ours(path, _is_paper_file):
            log.warning("%s is not Tether's own, so it is left as it is; move it away to get a new one", path)
        elif isinstance(content, list):
            write_csv(path, content)
        else:
            with atomic_writer(path, shared=True) as file:
                if isinstance(content, Chart):
                    file.buffer.write(as_pdf(content, _mark(path)))
                else:
                    file.write(f"% {_mark(path)}, and will replace it unless you delete this line.\n{content}\n")


def remove_paper(contest_folder: Path, keep: Sequence[str] = ()) -> None:
    """Remove the files that Tether wrote, which a contest that has gone on since would leave out of date."""
    if not (folder := contest_folder / FOLDER).is_symlink():
        for path in folder.glob("*"):
            if path.name not in keep and is_ours(path, _is_paper_file):
                path.unlink(missing_ok=True)


def tex(text: str) -> str:
    """Escape text for LaTeX, on one line. Letters beyond Latin stay as they are, and need XeLaTeX or LuaLaTeX."""
    printable = (" " if unicodedata.category(character)[0] in "CZ" else character for character in text)
    escaped = "".join(TEX.get(character, character) for character in printable)
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.


def _mark(path: Path) -> str:
    """A file's mark holds its name, so that a copy under another name belongs to the user."""
    return f"Tether wrote {path.name}"


def _is_paper_file(path: Path) -> bool:
    if path.name in CSV_COLUMNS:
        with path.open(encoding="utf-8", newline="") as file:
            return next(csv.reader(file), []) == CSV_COLUMNS[path.name]
    if path.suffix == ".pdf":
        return f"/Creator ({_mark(path)})".encode() in b" ".join(path.read_bytes().split())
    return path.suffix == ".tex" and path.read_bytes().startswith(f"% {_mark(path)},".encode())


def _tabular(columns: Sequence[str], rows: Sequence[Sequence[str]], alignment: str) -> str:
    head, *body = (" & ".join(map(tex, row)) + r" \\" for row in (columns, *rows))
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join(lines)


def _minus(cell: str) -> str:
    """Give the negative numbers of a cell a true minus sign."""
    return cell.replace("-", "−")


def _scores(contest: Contest) -> dict[str, str | Rows]:
    """The LaTeX table has the headline metrics, and the CSV file has every metric at every k."""
    metrics, printed, rows = contest.headline, [], []
    for one in (contest.start, *contest.entrants):
        by_seed = {metric: values.mean(1) for metric, values in one.values.items()}
        cells = [_minus(mean_and_spread(name, by_seed[name])) if name in by_seed else "–" for name in metrics]
        printed.append([one.name, str(len(one.runs)), *cells])
        for metric, values in by_seed.items():
            spread = float(values.std(ddof=1)) if len(values) > 1 else None
            rows.append([one.name, typed(one.setting), len(values), metric, float(values.mean()), spread])
    table = _tabular(["Arm", "Seeds", *metrics], printed, "lr" + "r" * len(metrics))
    return {"scores.tex": table, "scores.csv": [SCORE_COLUMNS, *rows]}


def _pairs_tex(families: Sequence[Family]) -> str:
    rows, names_metric = [], len(families) > 1
    for family in families:
        for match in family.matches:
            first = [match.label, *[family.metric] * names_metric]
            for start, gap in ((first, match.gap), (["in the rematch"], match.rematch)):
                if gap:
                    numbers = change(family.metric, gap.value), span(family.metric, gap.interval(), signed=True)
                    verdict = verdict_text(family, match) if gap is match.gap else ""
                    rows.append([*start, str(gap.seeds), *map(_minus, numbers), verdict])
    metric = ["Metric", "Seeds", "Difference"] if names_metric else ["Seeds", families[0].metric]
    return _tabular(["Pair", *metric, "Interval", "Verdict"], rows, "l" * (1 + names_metric) + "rrrl")


def _pair_rows(families: Sequence[Family]) -> Iterator[list[Any]]:
    for family in families:
        for match in family.matches:
            gap, again = (
                [one.seeds, one.value, *one.interval()] if one else [None] * 4 for one in (match.gap, match.rematch)
            )
            yield [match.first, match.second, family.metric, *gap, match.verdict, match.leader, *again]
