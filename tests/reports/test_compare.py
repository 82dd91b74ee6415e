import csv
import json
import statistics
import subprocess
import sys

import pytest

from evaluation.files.runs import find_runs
from evaluation.stats.comparison import compare
from rewards.errors import UserError

SOME = [0, 1, 2, 3, 4, 0, 1, 2]


def figures(page):
    with page.with_suffix(".csv").open(newline="") as file:
        return {(row["arm"], row["against"], row["metric"]): row for row in csv.DictReader(file)}


def test_a_sweep_is_grouped_by_seed_and_compared_in_pairs(folders, capsys):
    counts = {"quatro": [3] * 38 + [0], "gspo": [3] * 38 + [0], "dppo": [1] * 37 + [0, 2]}
    for method, correct in counts.items():
        for seed in range(3):
            folders.run(f"sweep/{method},seed={seed}", [seed + 1, *correct], [1] * 40, method, {"seed": seed})
    (folders.root / "sweep" / "multirun.yaml").touch()
    page = folders.compare(folders.root / "sweep", folders.root / "sweep" / "gspo,seed=0")

    rows = figures(page)
    by_seed = [100 * (seed + 1 + 3 * 38) / 160 for seed in range(3)]
    own = rows["quatro", "", "Pass@1"]
    assert float(own["value"]) == pytest.approx(statistics.mean(by_seed))
    assert float(own["seed_sd"]) == pytest.approx(statistics.stdev(by_seed))
    assert own["seeds"] == rows["gspo", "", "Pass@1"]["seeds"] == "3"
    gap = rows["quatro", "dppo", "Pass@1"]
    assert float(gap["low"]) < float(gap["value"]) == pytest.approx(100 * (114 - 39) / 160)
    assert (gap["verdict"], rows["quatro", "gspo", "Pass@1"]["verdict"]) == ("better", "within noise")
    assert float(rows["quatro", "step 0", "Pass@1"]["value"]) == pytest.approx(statistics.mean(by_seed) - 25)
    html = page.read_text()
    assert "quatro against dppo: 1 gained, 1 lost" in html
    assert "<td>gained</td><td>9/12</td><td>0/12</td><td>p38</td><td>What is 38 + 1?</td>" in html
    assert "<td>lost</td><td>0/12</td><td>6/12</td><td>p39</td>" in html
    for text in (html, capsys.readouterr().out, page.with_suffix(".md").read_text()):
        assert "quatro − gspo" in text and "72.5 ± 0.6" in text and "+46.9" in text


def test_runs_and_scored_folders_pair_by_problem_whatever_the_order(folders):
    run, scored = folders.run("run", SOME), folders.scored("theirs", [2 * c for c in SOME], n=8, reverse=True)
    page = folders.compare(run, scored, "--against", "theirs")
    rows = figures(page)
    assert [float(rows["quatro", "theirs", "Pass@1"][end]) for end in ("value", "low", "high")] == [0, 0, 0]
    assert ("theirs", "", "Pass@8") not in rows
    stored = json.loads((run / "results.json").read_text())["intervals"]["UCC@4"]
    assert [float(rows["quatro", "", "UCC@4"][end]) for end in ("low", "high")] == pytest.approx(stored, abs=1e-6)
    assert "record how it was sampled" in page.read_text() and "only the k they share" in page.read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"correct": SOME[:-1]}, r"different problems \(8 and 7, 7 with.*'p7'"),
        ({"row": {"gold": "1"}}, r"different problems \(8 and 8, 1 with"),
        ({"answer": "boxed"}, r"answer \('marked' and 'boxed'\)"),
        ({"similarity": "exact", "threshold": 0.8}, r"similarity \('counts' and 'exact'\), threshold \(0.9 and 0.8\)"),
        (
            {"sampling": {"temperature": 1.0, "top_p": 0.95, "max_new_tokens": 64}},
            r": sampling.temperature \(0.6 and 1.0\);",
        ),
    ],
)
def test_runs_measured_differently_are_refused_by_name(folders, options, message):
    runs = [folders.run("a", SOME), folders.run("b", **{"correct": SOME} | options)]
    with pytest.raises(UserError, match=message) as refusal:
        folders.compare(*runs)
    assert all(str(run) in str(refusal.value) for run in runs) and "\n" not in str(refusal.value)
    assert not (folders.root / "out").exists()


def test_a_scored_folder_does_not_hide_a_clash_between_two_runs(folders):
    runs = [folders.scored("s", SOME), folders.run("a", SOME), folders.run("b", SOME, sampling={"temperature": 1})]
    with pytest.raises(UserError, match="sampling.temperature"):
        folders.compare(*runs)


def test_unfinished_runs_are_flagged_and_kept_out_of_the_mean(folders):
    folders.run("0", SOME)
    folders.run("1", [0] * 8, settings={"seed": 1}, steps=2, finished=False)
    (folders.run("2", SOME, settings={"seed": 2}) / "results.json").unlink()
    result = compare(find_runs(folders.root))
    assert [(arm.name, len(arm.runs)) for arm in result.arms] == [("quatro", 1), ("quatro (unfinished)", 1)]
    assert result.notes == [
        f"{folders.root / '2'} is left out: it has no evaluation results.",
        f"{folders.root / '1'} is unfinished: it stopped at step 2.",
    ]


def test_many_arms_are_each_compared_with_the_first(folders):
    for name in "abcde":
        folders.scored(name, [1, 0], n=1)
    assert [pair.name for pair in compare(find_runs(folders.root)).pairs] == ["b − a", "c − a", "d − a", "e − a"]


def test_sft_runs_are_compared_by_token_weighted_nll(folders):
    tokens = [1, 9] * 10
    adamw = folders.sft("adamw", [1.0, 18.0] * 10, tokens)
    muon = folders.sft("muon", [3.0, 9.0] * 10, tokens, settings={"optim.name": "muon"})
    page = folders.compare(adamw, muon)
    gap = figures(page)["muon", "adamw", "NLL"]
    assert float(gap["value"]) == pytest.approx(-0.7)  # a mean over examples would give +0.5
    assert gap["verdict"] == "better (one seed)"
    assert "Batch hashes are equal" in page.read_text()
    folders.sft("other", [3.0, 9.0] * 10, tokens, settings={"optim.name": "dimuon"}, hashes="axc")
    notes = compare(find_runs(folders.root)).notes
    assert len(notes) == 2 and all("different batches, first at step 2" in note for note in notes)


def test_sft_runs_on_other_examples_or_tokens_are_refused(folders):
    base = folders.sft("base", [1.0, 2.0], [1, 2])
    for other, message in [
        (folders.sft("split", [1.0, 2.0], [1, 2], examples="other"), "different examples"),
        (folders.sft("cut", [1.0, 2.0], [1, 1]), "different tokens"),
        (folders.run("rl", SOME), "NLL and the other Pass@k"),
    ]:
        with pytest.raises(UserError, match=message):
            folders.compare(base, other)


def test_text_stays_text_in_every_output(folders, capsys):
    row = {"problem": '=1+1, "é"\n</script><b>'}
    names = ["=1+1", "[red]a|b $x^$ <i>"]
    page = folders.compare(folders.scored(names[0], [4] * 8, row=row), folders.scored(names[1], SOME, row=row))
    assert float(figures(page)[names[1], "'=1+1", "Pass@1"]["value"]) < 0  # a number keeps its sign
    with page.with_name("report-problems.csv").open(newline="", encoding="utf-8") as file:
        head, first, *_ = csv.reader(file)
    assert head[2] == "'=1+1 correct" and first == ["p0", "'" + row["problem"], "4", "4", "0", "4"]
    assert r"| \[red\]a\|b \$x^\$ \<i\> |" in page.with_suffix(".md").read_text()
    html = page.read_text()
    assert "&lt;/script&gt;&lt;b&gt;" in html and not any(tag in html for tag in ("<b>", "<i>", "</script>"))
    assert names[1] in capsys.readouterr().out


def test_mistakes_get_one_line(folders):
    run, bare = folders.run("run", SOME), folders.run("bare", None)
    (folders.root / "empty").mkdir()
    for arguments, message in [
        ([folders.root / "typo"], "typo is not a folder"),
        ([run / "results.json"], "is not a folder"),
        ([run, folders.root / "empty"], "empty holds no run"),
        ([run, bare], "bare holds no evaluated run"),
        ([run, "--against", "gspo"], "names no arm; choose from 'quatro'"),
        ([run, "--out", folders.root / "table.csv"], "must name an HTML file"),
        ([run, "--out", run / "report.html"], "own report"),
    ]:
        with pytest.raises(UserError, match=message):
            folders.compare(*arguments)
    (run / "eval/step-3/problems.jsonl").unlink()
    with pytest.raises(UserError, match="problems.jsonl is missing"):
        folders.compare(run)
    for text, message in [('{"format_version": 2}', "format_version 2"), ("{", "damaged"), ("{}", "not written by")]:
        (run / "results.json").write_text(text)
        with pytest.raises(UserError, match=f"results.json.*{message}"):
            folders.compare(run)


def test_the_command_runs_without_torch(folders):
    script = "import sys; from evaluation.__main__ import main; assert main() == 0; assert 'torch' not in sys.modules"
    arguments = ["compare", folders.scored("only", SOME), "--out", folders.root / "page.html"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "40.6" in done.stdout and (folders.root / "page.md").exists()
