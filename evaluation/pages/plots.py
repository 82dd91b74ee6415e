"""Charts as inline SVG. Their size is bounded, however long the run."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from markupsafe import Markup

COLOURS = ("#3b5bdb", "#e8590c", "#0ca678", "#ae3ec9", "#1098ad", "#d6336c", "#b08900", "#5c940d", "#7a5c46", "#343a40")
GREY = "#9aa3b2"
MAX_POINTS = 300
WIDTH = 3.9  # A chart is this many inches wide.
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tether",  # With a fixed salt, the same data give the same file.
    "pdf.fonttype": 42,  # Publishers refuse matplotlib's default, which is Type 3.
    "text.parse_math": False,  # A dollar sign in a label must not begin a formula.
    "font.size": 8.5,
    "axes.edgecolor": "#d5d9e2",
    "axes.labelcolor": "#667085",
    "axes.axisbelow": True,
    "grid.color": "#eceef3",
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **{f"{axis}tick.color": "#667085" for axis in "xy"},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
}


@dataclass(frozen=True)
class Series:
    """Values `y` at `x`, which holds numbers for lines and names for bars. Each value may have a range."""

    label: str
    x: Sequence[Any]
    y: Sequence[float]
    ranges: Sequence[Sequence[float]] | None = None  # [values, (low, high)]
    colour: str | None = None  # A series without a colour takes the next of COLOURS.
    dashed: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup
    legend: list[tuple[str, str]]  # The page draws these labels and colours itself, so that long names can wrap.
    axes: Any = field(default=None, compare=False)  # `as_pdf` draws these again.


def lines(title: str, series: Sequence[Series], xlabel: str = "step", log_x: bool = False) -> Chart:
    """Draw lines, with their ranges as bands. A gap stands for a value that is not finite."""
    with _axes(2.15) as axes:
        for one, colour in zip(series, _colours(series), strict=True):
            x, y = _thin(one.x), _thin(one.y)
            # A point with no neighbour draws no line, so it needs a marker to be seen.
            known = np.pad(np.isfinite(y), 1)
            marked = known[1:-1] if len(x) <= 12 and not one.dashed else known[1:-1] & ~known[:-2] & ~known[2:]
            style = "--" if one.dashed else "-"
            axes.plot(x, y, style, color=colour, linewidth=1.5, marker="o", markersize=3.5, markevery=list(marked))
            if one.ranges:
                axes.fill_between(x, *map(_thin, np.transpose(one.ranges)), color=colour, alpha=0.14, linewidth=0)
        axes.grid(axis="y")
        axes.set_xlabel(xlabel)
        axes.locator_params(axis="y", nbins=5)
        axes.yaxis.set_major_formatter(lambda value, _: f"{value:zg}")
        if not axes.dataLim.intervaly.any():  # A metric that stayed at zero is most likely a share.
            axes.set_ylim(-0.05, 1.05)
        if log_x:
            ticks = sorted({x for one in series for x in one.x})
            axes.set_xscale("log", base=2)
            axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
            axes.minorticks_off()
            margin = max(ticks[-1] / ticks[0], 2) ** 0.06  # Every tick is in view, even if it has no finite value.
            axes.set_xlim(ticks[0] / margin, ticks[-1] * margin)
        else:
            whole = all(float(x).is_integer() for one in series for x in one.x)
            axes.locator_params(axis="x", nbins=6, integer=whole, min_n_ticks=1)
        axes.figure.subplots_adjust(left=0.14, right=0.97, top=0.93, bottom=0.18)
        return _chart(title, axes, series)


def bars(title: str, series: Sequence[Series], xlabel: str) -> Chart:
    """Draw horizontal bars, side by side for each of the names in `x`, which the series share."""
    names = series[0].x
    with _axes(max(2.15, 0.5 + len(names) * (0.1 + 0.08 * len(series)))) as axes:
        height = 0.7 / len(series)
        for i, (one, colour) in enumerate(zip(series, _colours(series), strict=True)):
            axes.barh(np.arange(len(names)) + (i - (len(series) - 1) / 2) * height, one.y, height * 0.9, color=colour)
        axes.set_xlim(left=min(0.0, *(value for one in series for value in one.y)))
        _name_rows(axes, names, xlabel)
        return _chart(title, axes, series)


def intervals(
    title: str,
    series: Series,
    xlabel: str,
    colours: Sequence[str] = (),
    margin: float | None = None,
    wide: bool = False,
) -> Chart:
    """Draw a point and its range for each name in `x`, against a line at zero. A `margin` around zero is shaded."""
    height = max(1.3 if wide else 2.15, 0.5 + 0.24 * len(series.x))
    with _axes(height, 6.4 if wide else WIDTH) as axes:
        rows, colours = np.arange(len(series.x)), colours or [series.colour or COLOURS[0]]
        if margin:
            axes.axvspan(-margin, margin, color=GREY, alpha=0.16, linewidth=0)
        axes.axvline(0, color=GREY, linewidth=1)
        axes.hlines(rows, *np.transpose(series.ranges or ()), color=colours, linewidth=2)
        axes.scatter(series.y, rows, s=25, color=colours, zorder=3)
        _name_rows(axes, series.x, xlabel, 50 if wide else 30)
        return _chart(title, axes, [series])


def as_pdf(chart: Chart, creator: str) -> bytes:
    """Draw a chart for print, with the title and the legend that a page would add. The same data give the same file."""
    with _style():
        from matplotlib.lines import Line2D

        axes, file = chart.axes, io.BytesIO()
        axes.set_title(_drawable(chart.title), loc="left", fontsize=9)
        if chart.legend:
            keys = [Line2D([], [], color=colour, linewidth=2) for _, colour in chart.legend]
            labels = [_drawable(label) for label, _ in chart.legend]
            axes.figure.legend(keys, labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False)
        metadata = {"Creator": creator, "CreationDate": None}
        axes.figure.savefig(file, format="pdf", bbox_inches="tight", metadata=metadata)
        return file.getvalue()


@contextmanager
def _style() -> Iterator[None]:
    import matplotlib.style

    with matplotlib.style.context(["default", STYLE]):
        yield


@contextmanager
def _axes(height: float, width: float = WIDTH) -> Iterator[Any]:
    from matplotlib.figure import Figure

    with _style(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser draws the text, with its own fonts.
        yield Figure(figsize=(width, height)).add_subplot()


def _drawable(text: str) -> str:
    return text.encode(errors="replace").decode()  # Half a surrogate pair breaks matplotlib.


def _name_rows(axes: Any, names: Sequence[str], xlabel: str, longest: int = 30) -> None:
    half = longest // 2
    short = [name if len(name) <= longest else f"{name[: half - 1]}…{name[-half:]}" for name in map(_drawable, names)]
    axes.set_yticks(range(len(names)), short)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.set_xlabel(xlabel)
    axes.locator_params(axis="x", nbins=4)
    axes.grid(axis="x")
    axes.figure.tight_layout(pad=0.4)


def _chart(title: str, axes: Any, series: Sequence[Series]) -> Chart:
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    axes.figure.savefig(text, format="svg", transparent=True, metadata=no_metadata)
    svg = text.getvalue()
    legend = [(one.label, colour) for one, colour in zip(series, _colours(series), strict=True) if one.label]
    return Chart(title, Markup(svg[svg.index("<svg") :]), legend, axes)  # matplotlib has escaped the labels.


def _colours(series: Sequence[Series]) -> list[str]:
    return [one.colour or COLOURS[i % len(COLOURS)] for i, one in enumerate(series)]


def _thin(values: Sequence[float]) -> np.ndarray:
    """Reduce a line to at most MAX_POINTS values, each of which is the mean of the finite values in its stretch."""
    array = np.asarray(values, dtype=float)
    finite = np.isfinite(array)
    starts = np.linspace(0, len(array), min(len(array), MAX_POINTS), endpoint=False).astype(int)
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(np.where(finite, array, 0), starts) / np.add.reduceat(finite.astype(float), starts)
