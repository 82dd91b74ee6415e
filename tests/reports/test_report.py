import json
import math
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from evaluation.files.runs import load_run
from evaluation.pages import plots
from evaluation.report import write_report
from rewards.errors import UserError

AWKWARD = "</script></pre><script>document.title = 'ran'</script><img src=x> {{ 7 * 7 }} $\\frac$ 数 \ud83d"


def charts(html):
    return re.findall(r"<figcaption>\s*<h3>(.*?)</h3>", html)


def row(*cells):
    return "<tr>" + "".join(f"<td>{cell}</td>" for cell in cells)


def test_a_run_shows_its_curves_and_results_before_and_after(folders):
    html = write_report(folders.run("run", [4, 2] * 6, before=[1, 0] * 6)).read_text()
    assert set(charts(html)) == {
        *("Reward", "Entropy, nats a token", "Completion length, tokens", "KL from the old policy"),
        *("Pass@k, %", "Maj@k, %", "UCC@k, distinct solutions", "Pass@1 by subject", "Pass@1 by level"),
        *("Where the time went", "Seconds a step"),
    }
    assert html.count("<svg") == len(charts(html))
    assert row("Pass@1", "12.5", "75.0") in html and "In points: +62.5 from 12.5, better" in html
    assert row("Algebra", 6, "25.0", "100.0") in html and row("Geometry", 6, "0.0", "50.0") in html
    assert html.index(row(1, 4)) < html.index(row(2, 4)) < html.index(row(10, 4))
    assert "Showing 72 of 96 samples, from 12 of 12 problems" in html and html.count('<div class="sample ') == 72
    assert 'class="warning"' not in html
    assert not re.search(r"""(src|href)=["'](?!#)|url\((?!#)|@import""", html)  # nothing to fetch


def test_a_scored_folder_and_an_evaluation_show_no_training(folders):
    scored = folders.scored("theirs", [1, 0], n=1, row={"subject": None, "level": None, "truncated": None})
    evaluated = folders.run("base", [1, 0], settings={"command": "evaluate"}, steps=0, row={"truncated": True})
    html = write_report(scored).read_text()
    assert not charts(html) and "<h1>theirs</h1>" in html and "50.0%" in html
    html = write_report(evaluated).read_text()
    assert "<h1>evaluate · Qwen2.5-Math-1.5B</h1>" in html and "Training" not in html
    assert "100% of the samples were cut off" in html


def test_an_sft_run_shows_nll(folders):
    html = write_report(folders.sft("sft", [1.0, 9.0] * 5, [1, 9] * 5, before=[3.0, 27.0] * 5)).read_text()
    assert {"Loss", "NLL through training"} < set(charts(html))
    assert row("NLL", "3.0000", "1.0000") in html and "-2.0000 from 3.0000, better" in html


def test_a_run_that_stopped_or_was_killed_still_gets_a_page(folders):
    folder = folders.run("run", None, finished=False)
    html = write_report(folder).read_text()
    assert "stopped at step 3" in html and "not evaluated" in html and "Reward" in charts(html)
    (folder / "results.json").unlink()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "reward": NaN}\n{"step": 4, "reward": Infinity, "entropy": null}\n{"step": 5, "rew')
    assert "stopped at step 4" in write_report(folder).read_text()
    assert math.isnan(load_run(folder).history[2]["reward"])  # a repeated step takes its last row
    with (folder / "metrics.jsonl").open("a") as file:
        file.write("\n")
    with pytest.raises(UserError, match="metrics.jsonl, line 6"):
        write_report(folder)


def test_samples_may_be_deleted_to_save_space(folders):
    folder = folders.scored("theirs", [1, 0])
    (folder / "samples.jsonl").unlink()
    html = write_report(folder).read_text()
    assert "12.5%" in html and "<h2>Samples" not in html


@pytest.mark.parametrize("n", [4, pytest.param(256, marks=pytest.mark.slow)])
def test_the_page_is_small_however_large_the_run(folders, n):
    text = "Start. " + "so " * 1100 + "The end."
    folder = folders.run("run", [2] * 500, [1] * 500, steps=20_000, n=n, row={"completion": text})
    page = write_report(folder)
    html = page.read_text()
    print(f"{page.stat().st_size:,} bytes")
    assert page.stat().st_size < 2.5e6
    assert f"Showing 600 of {1000 * n:,} samples, from 100 of 500 problems" in html
    assert html.count(f"{len(text) - 3000} characters left out") == html.count("The end.") == 600
    assert "What is 495 + 1?" in html


def test_many_subjects_are_pooled(folders):
    folder = folders.scored("theirs", [1] * 50)
    rows = [json.loads(line) for line in (folder / "problems.jsonl").read_text().splitlines()]
    lines = [json.dumps(one | {"subject": one["problem_id"]}) for one in rows]
    (folder / "problems.jsonl").write_text("\n".join(lines))
    assert row("30 others", 30, "25.0") in write_report(folder).read_text()


def test_a_long_curve_is_thinned_to_means():
    thinned = plots._thin([1.0, 3.0, math.nan] * plots.MAX_POINTS)
    assert thinned.tolist() == [2.0] * plots.MAX_POINTS


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_in_a_browser_model_text_stays_text_and_the_filter_works(folders, tmp_path):
    page = write_report(folders.scored("theirs", [4, 0, 2], row={"completion": AWKWARD, "subject": AWKWARD}))
    probe = """<script>
    const visible = () => [...document.querySelectorAll(".problem")].filter(one => one.offsetHeight).length;
    const choose = (name, value) => {
      const field = document.querySelector(`[name=${name}]`);
      field.value = value;
      field.dispatchEvent(new Event("input", {bubbles: true}));
      return visible();
    };
    document.body.dataset.seen = encodeURIComponent(JSON.stringify({
      title: document.title, scripts: document.scripts.length, images: document.images.length,
      text: document.querySelector(".sample pre").textContent,
      drawn: [...document.querySelectorAll("svg")].map(one => one.getBoundingClientRect().height > 100),
      shown: [visible(), choose("verdict", "wrong"), choose("words", "IS 2 + 1"), choose("words", "nowhere")],
      fetched: performance.getEntriesByType("resource").length, overflows: document.body.scrollWidth > innerWidth,
    }));
    </script>"""
    page.write_text(page.read_text().replace("</body>", probe + "</body>"))
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    command = ["chromium", *flags.split(), "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert json.loads(unquote(re.search(r'data-seen="(.*?)"', dom)[1])) == {
        "title": "theirs · Tether",
        "scripts": 2,
        "images": 0,
        "text": AWKWARD[:-1] + "\\ud83d",
        "drawn": [True] * 5,
        "shown": [3, 2, 1, 0],
        "fetched": 0,
        "overflows": False,
    }


@pytest.mark.parametrize(("x", "whole"), [([1, 2, 3], True), ([0.25, 0.6, 1.02], False)])
def test_an_axis_has_ticks_to_read_and_counts_have_whole_ones(x, whole):
    svg = plots.lines("", [plots.Series("", x, [100, 200, 300])]).svg
    ticks = [tick for tick in map(float, re.findall(r">([\d.]+)</text>", svg)) if tick < 50]
    assert len(ticks) >= 3 and all(tick.is_integer() for tick in ticks) == whole
