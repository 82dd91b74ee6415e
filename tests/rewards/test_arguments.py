"""Arguments from the config, the penalty for overlong completions, and async functions in an evaluation."""

import asyncio
import json
from contextlib import nullcontext

import pytest

from rewards import RewardMix, Verdict, overlong
from rewards.errors import UserError
from tests.parts import SMALL_EVAL, configure, metrics, run
from trainer.cli.compose import compose_jobs
from trainer.collect.rewarder import reward_groups
from trainer.types import Completion, Episode, Group, Problem

HERE = "tests.rewards.test_arguments"
ROWS = {"prompts": ["p"] * 2, "completions": ["a", "bcd"], "correct": [False] * 2, "row_names": ["x", "y"]}


def scaled(completions, truncated=None, level=1.0, flip=False, **_):
    return [level * len(text) * (-1 if flip else 1) for text in completions]


def limits(token_limits, truncated, completion_ids, log_extra):
    log_extra("length", [len(ids) for ids in completion_ids])
    log_extra("truncated", truncated)
    return token_limits


async def crowded(completions, log_metric, log_extra, flying=[]):  # noqa: B006
    flying.append(1)
    await asyncio.sleep(0)
    log_metric("calls", len(flying))
    log_extra("text", completions)
    await asyncio.sleep(0)
    flying.pop()
    return [len(text) for text in completions]


def test_a_sweep_varies_an_argument():
    jobs = compose_jobs(["-m", f"reward.functions=[{HERE}.scaled]", "reward.args.scaled.level=2,0.5"])
    mixes = [RewardMix(job.reward.functions, args=job.reward.args) for job in jobs]
    assert [mix(**ROWS, columns={})[0] for mix in mixes] == [[2, 6], [0.5, 1.5]]
    with pytest.raises(UserError, match=r"reward\.args\.scaled\.level has the name of a column"):
        mixes[0](**ROWS, columns={"level": [1, 2]})


@pytest.mark.parametrize(
    "args, fault",
    [
        ({"scald": {"level": 2}}, "names none of reward.functions, which are scaled"),
        ({"scaled": {"levle": 2}}, "unknown key reward.args.scaled.levle: scaled takes level, flip"),
        ({"scaled": {"truncated": True}}, "an argument that the run gives"),
        ({"scaled": {"level": "2,5"}}, "must be a number"),
        ({"scaled": {"flip": "no"}}, "must be true or false"),
    ],
)
def test_a_mistyped_argument_is_refused(args, fault):
    with pytest.raises(UserError, match=fault):
        RewardMix([f"{HERE}.scaled"], args=args)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys, fault",
    [
        ([f"reward.functions=[{HERE}.scaled]", "reward.args.scaled.level=2"], "has the name of a column"),
        (["reward.functions=[rewards.overlong]"], "has a column truncated"),
    ],
)
@pytest.mark.parametrize("place", [["data.path={}"], ["command=evaluate", "eval.path={}", "eval.verifier=none"]])
def test_a_clash_with_a_column_shows_before_any_weights_load(tiny, tmp_path, monkeypatch, keys, fault, place):
    monkeypatch.setattr("trainer.model.build.load_model", None)
    (file := tmp_path / "rows.csv").write_text("problem,answer,level,truncated\n1+1?,2,3,no\n")
    with pytest.raises(UserError, match=fault):
        run(tiny(), tmp_path / "run", *keys, *(key.format(file) for key in place))


@pytest.mark.parametrize("limit, buffer", [(100, 20), (64, 16), (7, 7), (30, 1)])
def test_the_overlong_penalty_is_that_of_trl(limit, buffer):
    peer = pytest.importorskip("trl.rewards").get_soft_overlong_punishment(limit, buffer)
    ids = [[0] * length for length in range(limit + 3)]
    assert overlong(ids, [limit] * len(ids), [False] * len(ids), buffer / limit) == pytest.approx(peer(ids))
    assert overlong([[0]], [limit], [True]) == [-1]


def test_the_share_must_be_one():
    with pytest.raises(UserError, match="share must be a share of the limit"):
        configure("unused", "unused", "reward.functions=[rewards.overlong]", "reward.args.overlong.share=512")


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_stage_and_the_evaluation_have_their_own_limit_and_async_calls_overlap(tiny, tmp_path):
    keys = [f"reward.functions=[{HERE}.limits,rewards.overlong,{HERE}.crowded]", "reward.args.overlong.share=1"]
    keys += ["curriculum.stages=[{steps:1,max_new_tokens:4},{steps:1,max_new_tokens:12}]", "train.baseline=false"]
    run(tiny(), tmp_path, *keys, *SMALL_EVAL, "eval.verifier=none", "eval.every=0")
    for row, limit in zip(metrics(tmp_path), (4, 12), strict=True):
        assert row["reward/limits"] == limit
        assert row["reward/overlong"] == pytest.approx(-row["completion_length"] / limit)
    rows = lines(tmp_path / "eval/step-2/samples.jsonl")
    for row in rows:
        parts = row["reward_parts"]
        assert (parts["limits"], parts["overlong"]) == (8, -row["tokens"] / 8)
        assert (row["limits/length"], row["limits/truncated"]) == (row["tokens"], row["truncated"])
        assert (row["crowded/text"], parts["crowded"]) == (row["completion"], len(row["completion"]))
    # The first problem shows that the function is async, and the other four then run together.
    assert sorted(row["reward_parts"]["crowded/calls"] for row in rows) == [1] * 4 + [4] * 16


@pytest.mark.parametrize(
    ("key", "refused"),
    [
        ("reward.args.scaled.api_key=0123abcd4567", True),
        ("+selector.args.password=hunter2hunter2", True),
        ("rollout.env_args.dsn='postgres://me:dummy-word@db/x'", True),
        ("rollout.env_args.secret=elephant", False),
    ],
)
def test_a_credential_among_the_arguments_is_refused_without_being_shown(key, refused):
    keys = ["rollout.env=examples.guessing.Guessing", f"reward.functions=[{HERE}.scaled]", key]
    with pytest.raises(UserError, match="looks like a credential") if refused else nullcontext() as caught:
        assert compose_jobs(keys)
    assert not refused or key.partition("=")[2].strip("'") not in str(caught.value)


def test_an_episode_that_ran_out_of_turns_is_not_overlong():
    episodes = [Episode([{}], out_of_turns=True), Episode([{}])]
    completions = [Completion((1,), [2], truncated=True, episode=episode) for episode in episodes]
    group = Group(Problem("p", "Why?", "7"), completions, ["", ""], [Verdict("7", True)] * 2)
    reward_groups([group], RewardMix(["x.cut"], given={"x.cut": lambda completions, truncated: truncated}))
    assert group.rewards == [0, 1]
