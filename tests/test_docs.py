"""The README and the docs name only files, headings and keys that exist, and the commands in their bash blocks work.

Every command is checked in the default tier. The slow tier also runs it, on a tiny model.
"""

import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs import keys
from trainer.cli.compose import compose_plan

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHRUNK = [page for page in PAGES if page.name != "tutorial.md"]  # test_tutorial.py runs that page as written.
# These take many minutes or a real model. tests/test_benchmarks.py runs them at a small size.
MEASUREMENTS = (
    "benchmarks.step",
    "benchmarks.rollouts",
    "benchmarks.rounding",
    "benchmarks.scaling",
    "benchmarks.gpu",
    "benchmarks.families",
    "benchmarks.lag",
    "benchmarks.plain",
    "benchmarks.qlora",
    "benchmarks.routing",
    "benchmarks.modelled",
    "benchmarks.verdicts",
    "benchmarks.contest_cost",
    "benchmarks.last_evaluations",
    "benchmarks/scoring.py",
)
# Each subcommand of `tether` can also be started as a module.
MODULE_FORMS = {
    "score": ["-m", "evaluation", "score"],
    "compare": ["-m", "evaluation", "compare"],
    "report": ["-m", "evaluation", "report"],
    "launch": ["-m", "launch"],
}
TETHER = str(Path(sys.executable).with_name("tether"))
FOLDERS = ("benchmarks", "conf", "docs", "evaluation", "examples", "launch", "rewards", "tests", "trainer")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def commands(page):
    lines = "".join(blocks(page, "bash")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def trainer_arguments(words):
    """Return the Hydra arguments of a command that starts the trainer, or None for any other command."""
    if words[0] == "tether":
        return None if words[1] in MODULE_FORMS else words[1:]
    at = next((index for index in range(len(words)) if words[index : index + 2] == ["-m", "trainer"]), None)
    return None if at is None else words[at + 2 :]


def assert_exists(path, anchor):
    assert path.exists(), path
    if anchor:
        prose = re.sub(r"```.*?```", "", path.read_text(), flags=re.S)
        headings = re.findall(r"^#+ (.*)", prose, re.M)
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (path, anchor)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        assert_exists(page.parent / (target or page.name), anchor)
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    named = re.findall(rf"[` ]((?:{'|'.join(FOLDERS)})/[\w./*-]*)(?<!\.)", page.read_text())
    assert [name for name in named if not any(ROOT.glob(name.rstrip("/")))] == []


def test_the_pages_that_the_code_names_exist():
    files = [path for folder in FOLDERS for suffix in ("py", "yaml") for path in ROOT.glob(f"{folder}/**/*.{suffix}")]
    for file in [ROOT / "CHANGELOG.md", *files]:
        for page, anchor in re.findall(r"\b(docs/\w+\.md)#?([\w-]*)", file.read_text()):
            assert_exists(ROOT / page, anchor)


def test_the_keys_that_the_pages_name_exist():
    table = (ROOT / "docs/config.md").read_text().partition("\n## Keys\n")[2]
    known = set(re.findall(r"^\| `(\w+\.\w+)`", table, re.M))
    sections = "|".join({key.partition(".")[0] for key in known} - {"method"})  # Each method has its own keys.
    for page in PAGES:
        named = set(re.findall(rf"`'?((?:{sections})\.(?!py\b|json|yaml)\w+)", page.read_text()))
        assert named - known == set(), page.name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_exist_and_compose(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for words in commands(page):
        if (arguments := trainer_arguments(words)) is not None:
            assert "--help" in arguments or compose_plan(arguments).jobs
        elif words[0] == "make":
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        elif words[0] == "python":
            assert importlib.util.find_spec(words[2]) if words[1] == "-m" else (ROOT / words[1]).exists()
        else:
            assert words[0] in ("pip", "source") or words[0] == "tether" and words[1] in MODULE_FORMS, words


def test_the_table_of_keys_is_current():
    assert keys.PAGE.read_text() == keys.page(), "run `make docs`"


def shrink(arguments, tiny):
    """Return the arguments of the same command with a tiny model, local problems and the CPU."""
    given = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
    (job, *_) = compose_plan(arguments).jobs
    config, stages = job.config, range(len(job.config.curriculum.stages))
    model = tiny("qwen3") if config.rollout.tools or config.rollout.env else tiny()  # Episodes need ChatML's tokens.
    small = {"hardware": "cpu", "rollout.prompts": 8, "rollout.group_size": 2, "rollout.max_new_tokens": 4}
    small |= {"eval.limit": 2, "eval.samples": 2, "eval.max_new_tokens": 4}
    small |= {f"curriculum.stages.{n}.{key}": 2 for n in stages for key in ("steps", "max_new_tokens")}
    small |= {} if stages else {"train.steps": 2}
    small |= {"sft.holdout": 2, "sft.batch_size": 4} if config.command == "sft" else {}
    if config.command == "contest":
        small |= {"contest.methods": "[grpo]", "contest.lrs": "[1e-5]", "contest.seeds": 2, "contest.holdout": 2}
        small |= {"contest.updates": "null", "contest.stress": "null", "contest.metric": "Pass@1"}
        small |= {"contest.challenger": "null"}
    small |= {} if Path(given.get("model.name", "?")).exists() else {"model.name": model}
    small |= {"teacher.name": model} if config.teacher.name else {}
    small |= {"seed": "0,1"} if "," in given.get("seed", "") else {}
    for section in ("data", "eval"):
        if Path(getattr(config, section).path or "?").exists():
            continue  # An earlier command of the page wrote these problems.
        if getattr(config, section).name in ("countdown", "reasoning_gym", "seeds"):
            small[f"{section}.size"] = 10
        elif getattr(config, section).name not in (None, "arithmetic", "calculator") and f"{section}.path" not in given:
            small[f"{section}.path"] = "held_out.jsonl"
    small |= {f"eval.sets.{label}.path": "held_out.jsonl" for label in config.eval.sets}
    small |= {"checkpoint.every": 1} if "checkpoint.every" in given else {}
    small |= {"train.fork": Path(given["train.fork"]).with_name("step-1")} if config.train.fork else {}
    if "reward.functions" not in given:
        small["reward.functions"] = "[tests.parts.letters]"
    kept = [argument for argument in arguments if argument.split("=")[0] not in small]
    return [*(f"{key}={value}" for key, value in small.items()), *kept]


def page_cases():
    """Each page's commands run as written. Where a page has subcommands, it runs again with their module forms."""
    for page in SHRUNK:
        yield pytest.param(page, False, id=page.name, marks=() if page.name == "evaluation.md" else pytest.mark.slow)
        if any(words[0] == "tether" and words[1] in MODULE_FORMS for words in commands(page)):
            yield pytest.param(page, True, id=f"{page.name} as modules", marks=pytest.mark.slow)


@pytest.mark.parametrize(("page", "as_modules"), list(page_cases()))
def test_commands_run(page, as_modules, tiny, tmp_path, monkeypatch):
    rows = [{"problem": f"{n}+1?", "solution": f"\\boxed{{{n + 1}}}", "level": n % 5 + 1} for n in range(20)]
    (tmp_path / "held_out.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if page.name == "code.md":
        if not shutil.which("bwrap"):
            pytest.skip("install bubblewrap")
        for name in ("held_out.jsonl", "tasks.jsonl", "more_tasks.jsonl"):
            tasks = [{"problem": f"Return {n} in {name}.", "tests": f"assert f() == {n}"} for n in range(9)]
            (tmp_path / name).write_text("".join(json.dumps(task) + "\n" for task in tasks))
    (tmp_path / "problems.csv").write_text("problem,answer\nWhat is 1+1?,2\nAnd 2+2?,4\n")
    (tmp_path / "samples.jsonl").write_text(json.dumps({"problem": "1+1?", "gold": "2", "completion": "\\boxed{2}"}))
    (tmp_path / "poems.csv").write_text("prompt,ending\nRhyme with cat,at\nRhyme with dog,og\n")
    (tmp_path / "more_poems.csv").write_text("prompt,ending\nRhyme with pen,en\nRhyme with sun,un\n")
    (tmp_path / "verses.csv").write_text("prompt,ending,completion\nRhyme with cat,at,A hat.\n")
    shutil.copytree(tiny(), tmp_path / "outputs/sft/model")
    for name in ("examples", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    for block in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            with (tmp_path / named[1]).open("a") as file:  # A page may show one file in several blocks.
                file.write(block)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    for words in commands(page):
        if words[0] not in ("python", "tether") or any(name in words for name in MEASUREMENTS):
            continue
        if any(word.startswith(("hydra/launcher=", "hydra/sweeper=")) for word in words):
            continue  # These need a cluster or many trials. tests/entry/test_plugins.py runs the plug-ins.
        if "experiment=gem" in words and not importlib.util.find_spec("gem"):
            continue
        if arguments := trainer_arguments(words):
            shrunk = arguments if {"--help", "--cfg"} & set(arguments) else shrink(arguments, tiny)
            words = ["python", "-m", "trainer", *shrunk] if as_modules else ["tether", *shrunk]
        elif words[0] == "tether" and as_modules:
            words = ["python", *MODULE_FORMS[words[1]], *words[2:]]
        program = TETHER if words[0] == "tether" else sys.executable
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(ROOT), *filter(None, [os.getenv("PYTHONPATH")])]),
        }
        done = subprocess.run([program, *words[1:]], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, (words, done.stdout[-2000:], done.stderr[-2000:])
