"""The page's opening and paper/, for contests whose scores are scripted."""

import csv
import json
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from evaluation.pages.contest_answer import answer, verdict_text
from evaluation.pages.contest_charts import answer_chart
from evaluation.pages.contest_method import method
from evaluation.pages.paper import remove_paper, tex, write_paper
from evaluation.stats.verdicts import DISPUTED, OPEN
from tests.contest.test_rounds import by_method, play  # noqa: F401

AWKWARD = r"=[a]*_b 5% #1 & $x^2$ {~} \input{missing} <|> --c ^^5c"


@pytest.fixture
def played(play):  # noqa: F811
    """QUATRO is 500 behind GSPO and level with DPPO. It is the challenger, so it stands first in each pair."""
    truth = by_method(quatro=500, gspo=1000, dppo=500)
    keys = "contest.methods=[gspo,quatro,dppo] contest.challenger=quatro contest.seeds=5 contest.control=true"
    return play(truth, f"{keys} contest.hourly_price=3")[0]


def numbers(text):
    return [float(one) for one in re.findall(r"-?\d+(?:\.\d+)?", text)]


def scores(contest, arm):
    """Read each seed's score from the runs' own results."""
    files = sorted(contest.folder.glob(f"final/{arm}/*/results.json"))
    return np.array([json.loads(file.read_text())["Reward"] for file in files])


def rows(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def write(contest):
    families = contest.families()
    write_paper(contest, families, {"verdicts": answer_chart(contest, families[0])})
    return contest.folder / "paper"


def test_the_answer_names_the_winner_first_and_does_not_call_an_open_pair_equal(played):
    won, rest, gain = answer(played, played.families())
    lead, low, high = numbers(won)
    assert won.startswith("In Reward, gspo beats quatro by ") and 0 < low < lead < high
    assert lead == pytest.approx(scores(played, "gspo").mean() - scores(played, "quatro")[:3].mean(), abs=1e-3)
    assert rest.startswith("quatro and dppo are undecided after 5 seeds, and could differ by up to ")
    assert numbers(rest)[1] > abs(scores(played, "quatro").mean() - scores(played, "dppo").mean())
    assert numbers(gain) == pytest.approx([0, 500, 1000], abs=3) and "every arm beats a control" in gain

    family = played.families()[0]
    disputed = replace(family, matches=[replace(family.matches[0], verdict=DISPUTED)])
    won, rest, _ = answer(played, [disputed])
    assert won.startswith("No method is shown") and "undecided, since a rematch" in rest
    unmatched = replace(family.matches[0], verdict=OPEN, again=played.arms[0])
    assert "budget ended before a rematch" in answer(played, [replace(family, matches=[unmatched])])[1]
    assert verdict_text(family, unmatched) == "gspo leads; the budget ended before a rematch"


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("truth", "keys", "words"),
    [
        (
            {},
            "[quatro,grpo,gspo] contest.updates=[1] contest.margin=99",
            ["2 pairs are equal within 99", "same method"],
        ),
        ({}, "[grpo] contest.control=true", ["so there is no winner", "no arm is shown to beat a control"]),
        (
            {"quatro": 900, "gspo": 600, "dppo": 300},
            "[grpo,quatro,gspo,dppo]",
            ["6 of the 6 pairs have a winner", "at the widest, quatro beats grpo by "],
        ),
    ],
)
def test_any_result_takes_two_or_three_sentences(play, truth, keys, words):  # noqa: F811
    contest, _ = play(by_method(**truth), f"contest.seeds=3 contest.methods={keys}")
    sentences = answer(contest, contest.families())
    assert len(sentences) in (2, 3) and all(one in " ".join(sentences) for one in words)


def test_the_tables_and_the_method_hold_what_the_runs_left(played):
    paper = write(played)
    table = {row["arm"]: row for row in rows(paper / "scores.csv")}
    for arm in ("gspo", "quatro"):
        own, row = scores(played, arm), table[arm]
        found = [float(row[key]) for key in ("seeds", "mean", "standard_deviation")]
        assert found == pytest.approx([len(own), own.mean(), own.std(ddof=1)], abs=1e-5)
        assert f"{arm} & {len(own)} & {own.mean():.4f} $\\pm$ " in (paper / "scores.tex").read_text()
    lost, level = rows(paper / "verdicts.csv")
    assert (lost["first"], lost["higher"], level["verdict"], level["higher"]) == ("quatro", "gspo", "open", "")
    assert float(lost["low"]) < float(lost["difference"]) < float(lost["high"]) < 0
    assert f"& $-${-float(lost['difference']):.4f} &" in (paper / "verdicts.tex").read_text()
    figure = (paper / "verdicts.pdf").read_bytes()
    assert figure.startswith(b"%PDF") and b"/Type3" not in figure

    text, final = (paper / "method.tex").read_text(), len([*played.folder.glob("final/*/*/")])
    assert all(words in text for words in ("3 to 5 seeds", f"{final} final runs", r"5\% by Holm", r"cost \$0.0"))
    played.record["changes"] = [{"key": "contest.margin", "tested": True}]
    assert "changed after test scores were known (contest.margin)" in method(played, played.families())


def test_only_tethers_own_files_are_replaced_or_removed(played, caplog):
    paper = write(played)
    first = {path.name: path.read_bytes() for path in paper.iterdir()}
    mine = {"scores.tex": first["scores.tex"].partition(b"\n")[2], "scores.csv": b"a,b\n"}
    mine |= {"copy.pdf": first["verdicts.pdf"], "copy.tex": first["method.tex"], "copy.csv": first["scores.csv"]}
    for name, content in mine.items():
        (paper / name).write_bytes(content)
    write(played)
    assert {path.name: path.read_bytes() for path in paper.iterdir()} == first | mine
    assert "scores.tex is not Tether's own" in caplog.text and "verdicts" not in caplog.text
    remove_paper(played.folder)
    assert {path.name: path.read_bytes() for path in paper.iterdir()} == mine


def test_a_name_is_no_formula_and_no_command(played):
    played.start.name = AWKWARD + "\n\ud800"
    paper = write(played)
    assert rows(paper / "scores.csv")[0]["arm"].startswith(f"'{AWKWARD}")
    (row,) = (line for line in (paper / "scores.tex").read_text().splitlines() if line.startswith("="))
    assert r"\input" not in row and len(re.findall(r"(?<!\\)&", row)) == 2 and not re.search(r"(?<!\\)[%#_^~]", row)


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX and poppler")
def test_latex_compiles_every_file_without_a_package_and_prints_a_name_as_typed(played):
    played.entrants[0].name = "[x]*" + AWKWARD
    paper = write(played)
    body = "\n\n".join(f"\\input{{{path.name}}}" for path in paper.glob("*.tex"))
    head = r"\documentclass{article}\usepackage{graphicx}\pdfpagewidth=20in\begin{document}\includegraphics{verdicts}"
    (paper / "main.tex").write_text(f"{head}\n\n{tex(AWKWARD)}\n\n{body}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "main.tex"], cwd=paper, check=True)
    printed = subprocess.run(["pdftotext", "main.pdf", "-"], cwd=paper, check=True, capture_output=True, text=True)
    for words in ("[x]*=[a]*", "5% #1 & $x", r"\input{missing} <|> --c"):
        assert words in printed.stdout
