"""How several eval sets are asked for."""

import pytest

from rewards.errors import UserError
from trainer.cli.compose import compose_jobs, compose_plan
from trainer.cli.objective import check_objective
from trainer.config import input_paths


def sets(*arguments):
    (config,) = compose_jobs(list(arguments))
    return config.eval.every_set()


def test_a_list_of_presets(caplog):
    found = sets("eval=[gsm8k,aime24,minerva]", "eval.samples=4", "eval.limit=3", "eval.sets.minerva.max_new_tokens=9")
    for label, one in found.items():
        (alone,) = sets(f"eval={label}").values()
        assert (one.name, one.subset, one.split, one.limit) == (alone.name, alone.subset, alone.split, 3)
    assert [(one.samples, one.max_new_tokens) for one in found.values()] == [(4, 3000), (32, 3000), (4, 9)]
    assert not caplog.messages


@pytest.mark.slow
def test_lists_in_files_and_sweeps(tmp_path):
    files = {
        "experiment/mine": "# @package _global_\ndefaults: [{override /eval: [gsm8k, amc23, own]}]\n"
        "command: sft\neval: {sets: {amc23: {samples: 2}}}",
        "eval/own": "defaults: [aime25, _self_]\ntemperature: 1",
        "eval/quick": "samples: 2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    (config,) = compose_jobs([f"--config-dir={tmp_path}", "experiment=mine"])
    found = config.eval.every_set()
    assert list(found) == ["gsm8k", "amc23", "own"] and config.sft.evaluate
    assert (found["amc23"].samples, found["own"].samples, found["own"].temperature) == (2, 32, 1)
    assert [one.samples for one in sets(f"--config-dir={tmp_path}", "eval=[gsm8k,quick]").values()] == [2]
    jobs = compose_jobs(["-m", "eval=[gsm8k,amc23],minerva"])
    assert [list(job.eval.sets) for job in jobs] == [["amc23"], []]


@pytest.mark.parametrize(
    "line, said",
    [
        ("eval=[gsm8k,amc32]", "unknown choice eval=amc32; did you mean amc23"),
        ("eval=[gsm8k,amc23,gsm8k]", "gsm8k"),
        ("eval.sets.amc23.samples=2", "eval.sets.amc23 names no problems"),
        ("eval.sets.a={name:x,sample:2}", "unknown key eval.sets.a.sample; did you mean eval.sets.a.samples"),
        ("eval.sets.a={name:x,every:2}", "unknown key eval.sets.a.every"),
        ("eval.sets.a={name:x,samples:0}", "eval.sets.a.samples must be 1 or more"),
        ("eval.sets.a={name:x,samples:many}", "eval.sets.a.samples must be a whole number"),
        ("eval.sets.a={name:x,similarity:count}", "unknown choice eval.sets.a.similarity=count"),
        ("eval.sets.a=aime24", "eval.sets.a must be"),
        ("eval.sets=[aime24]", r"eval.sets must be .*eval=\["),
        ("eval.sets.mean.name=x", "cannot be called 'mean'"),
        ("eval.sets.a.name=x eval.label=../up", "cannot be called '../up'"),
        ("eval=gsm8k eval.sets.gsm8k.name=x", "two eval sets are called gsm8k"),
        ("eval=none eval.sets.a.name=x", "go beside a first set"),
    ],
)
def test_mistakes(line, said):
    with pytest.raises(UserError, match=said):
        compose_jobs(line.split())


def test_unread_keys_are_judged_set_by_set(caplog):
    compose_jobs(["eval=[gsm8k,amc23]", "eval.temperature=0", "eval.top_p=0.5", "eval.sets.amc23.temperature=1"])
    assert not caplog.messages
    compose_jobs(["eval=[gsm8k,amc23]", "eval.sets.amc23={name:x,temperature:0,top_p:0.5}"])
    assert caplog.messages == ["eval.sets.amc23.top_p has no effect: eval.temperature=0 is greedy"]


def test_objectives_and_local_files():
    line = ["-m", "eval=[gsm8k,amc23]", "eval.sets.own.path=2024", "eval.embedder=./encoder"]
    check_objective(plan := compose_plan([*line, "sweep.objective=sets.amc23.Maj@32"]))
    assert set(input_paths(plan.jobs[0].config)) == {"eval.sets.own.path", "eval.embedder"}
    with pytest.raises(UserError, match="mean.Pass@16"):
        check_objective(compose_plan([*line, "sweep.objective=mean.Pass@32"]))
