import sys

import pytest

from rewards import RewardMix, boxed_format, brevity, correctness
from rewards.errors import UserError

MODULE = """
import asyncio, functools
import numpy as np

def length(completions, **kwargs):
    return [len(completion) for completion in completions]

def strict(completions, level):
    return np.array(level, dtype="float32")

def only_hard(level, **kwargs):
    return [1.0 if value > 1 else None for value in level]

def as_in_trl(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, **kwargs):
    log_metric("seen", len(prompts))
    log_extra("note", prompts)
    return [len(ids) * trainer_state.global_step / trainer_state.max_steps for ids in completion_ids]

def spoils(completions, **kwargs):
    completions.clear()
    return [0, 0]

barrier = asyncio.Barrier(2)

async def meet(completions, value=1, **kwargs):
    await asyncio.wait_for(barrier.wait(), 30)
    return [value] * len(completions)

meet_too = functools.partial(meet, value=2)

def raises(level, **kwargs):
    return [1 / (value - 2) for value in level]

async def raises_later(level, **kwargs):
    return raises(level)

nan = lambda **kwargs: [0.0, float("nan")]
infinite = lambda **kwargs: [0.0, float("inf")]
text = lambda **kwargs: [0.0, "1"]
short = lambda **kwargs: [0.0]
scalar = lambda **kwargs: 1.0
needs = lambda solution, **kwargs: solution
brevity = length
number = 3
"""
BATCH = {
    "prompts": ["p", "q"],
    "completions": [r"\boxed{1}", "no"],
    "correct": [False, True],
    "row_names": ["row 7", "row 8"],
    "columns": {"gold": ["1", "2"], "level": [1, 2], "completion_ids": [[5, 6], [7]]},
}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("mine", None)


def test_weights_clamp_and_the_runs_own_verdicts():
    totals, parts = RewardMix(["rewards.correctness", "mine.length"], [2, -0.5], [-3, 3])(**BATCH)
    assert parts == {"correctness": [0.0, 1.0], "length": [9.0, 2.0]}
    assert totals == [-3.0, 1.0]


def test_none_means_does_not_apply(caplog):
    assert RewardMix(["mine.only_hard", "mine.strict"])(**BATCH) == ([1, 3], {"only_hard": [None, 1], "strict": [1, 2]})
    assert not caplog.text
    assert RewardMix(["mine.only_hard"])(**BATCH)[0] == [0, 1]
    assert "row 7" in caplog.text


def test_trls_extra_arguments():
    totals, parts = RewardMix(["mine.as_in_trl"])(**BATCH, step=5, max_steps=10)
    assert totals == [1.0, 0.5] and parts["as_in_trl/seen"] == [2, 2]


def test_async_functions_overlap_and_keep_their_loop():
    mix = RewardMix(["mine.meet", "mine.meet_too"])
    assert mix(**BATCH)[0] == mix(**BATCH)[0] == [3, 3]


def test_one_function_cannot_change_what_the_next_sees():
    assert RewardMix(["mine.spoils", "mine.length"])(**BATCH)[0] == [9, 2]


def test_functions_with_one_name_are_told_apart():
    assert list(RewardMix(["mine.brevity", "rewards.brevity"])(**BATCH)[1]) == ["mine.brevity", "rewards.brevity"]


def test_trls_own_function_works_unchanged():
    pytest.importorskip("trl")
    chats = [[{"role": "assistant", "content": text}] for text in ["<think>\nhm\n</think>\n4", "4"]]
    assert RewardMix(["trl.rewards.think_format_reward"])(**BATCH | {"completions": chats})[0] == [1, 0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("raises", r"row 8: ZeroDivisionError.*mine.py, line \d+"),
        ("raises_later", "row 8: ZeroDivisionError"),
        ("nan", "nan for row 8"),
        ("infinite", "inf for row 8"),
        ("text", "'1' for row 8"),
        ("short", "1 values for 2 completions"),
        ("scalar", "returned float"),
        ("needs", "needs 'solution'.*level"),
    ],
)
def test_a_faulty_function_is_named_in_one_line(name, message):
    with pytest.raises(UserError, match=f"mine.{name} .*{message}") as caught:
        RewardMix([f"mine.{name}"])(**BATCH)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([[]], "empty"),
        ([["length"]], "dotted path"),
        ([["mine.py"]], "dotted path"),
        ([["absent_module.f"]], "cannot import absent_module"),
        ([["mine.lenght"]], "has no 'lenght'"),
        ([["mine.number"]], "not a function"),
        ([["mine.length", "mine.length"]], "twice"),
        ([["mine.length"], [1, 2]], "2 values for 1 functions"),
        ([["mine.length"], [float("nan")]], "finite"),
        ([["mine.length"], None, [1, 0]], "reward.clamp"),
    ],
)
def test_bad_settings_are_refused_at_once(arguments, message):
    with pytest.raises(UserError, match=message):
        RewardMix(*arguments)


def test_a_users_own_rewards_file_is_named(tmp_path):
    (tmp_path / "rewards.py").write_text("def mine(**kwargs): ...")
    with pytest.raises(UserError, match="your rewards.py.*write rewards.py:mine"):
        RewardMix(["rewards.mine"])


@pytest.mark.parametrize("wrap", [str, lambda text: [{"role": "assistant", "content": text}]])
def test_built_in_functions(wrap):
    completions = [wrap(text) for text in ["", "#### 2", r"\boxed{2", r"\boxed{3}"]]
    assert correctness(completions=completions, gold=["2"] * 4) == [0, 1, 0, 0]
    assert boxed_format(completions=completions) == [0, 0, 0, 1]
    values = brevity(completions=completions)
    assert 1 == values[0] > values[1] > values[2] > values[3] > 0
