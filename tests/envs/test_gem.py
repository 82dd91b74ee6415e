"""The adapter for GEM, against the real package."""

import random

import pytest

from rewards.errors import UserError
from tests.envs.support import Stage
from tests.parts import metrics, results, run_arguments
from trainer.envs.gem import Gem
from trainer.types import Problem

gem = pytest.importorskip("gem")
pytest.importorskip("gem.envs")
GUESS = "game:GuessTheNumber-v0-easy"
# Game2048 and Minesweeper draw random numbers in their steps too.
GAMES = [
    "GuessTheNumber",
    "Game2048",
    "Minesweeper",
    "Mastermind",
    "Sudoku",
    "TowerofHanoi",
    "FifteenPuzzle",
    "Sokoban",
]
# These two games cannot draw a move of their own.
MOVES = {"Sudoku": ["1 1 1", "2 2 3", "3 4 2", "4 1 4"], "TowerofHanoi": ["A C", "A B", "C B", "B A"]}


def played_directly(id, seed, moves):
    game = gem.make(id)
    observation, info = game.reset(seed=seed)
    shown, total = [(observation, info.get("suffix"))], 0
    for turns, move in enumerate(moves, 1):
        observation, reward, terminated, truncated, info = game.step(move)
        total += reward
        if terminated or truncated or turns == len(moves):
            return shown, total, turns
        shown.append((observation, info.get("suffix")))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", GAMES)
def test_episodes_played_side_by_side_match_the_package(tiny, name):
    id, scripts = f"game:{name}-v0-easy", []
    for number in range(4):
        (game := gem.make(id)).reset(seed=number)
        moves = (
            [*MOVES[name][number:], *MOVES[name]][:5]
            if name in MOVES
            else [game.sample_random_action() for _ in range(5)]
        )
        scripts.append([move if "boxed" in move else f"\\boxed{{{move}}}" for move in moves])
    expected = [played_directly(id, 11, script) for script in scripts]

    named = ["rollout.env=trainer.envs.gem.Gem", f"rollout.env_args.id={id}", "rollout.max_turns=5"]
    stage = Stage(tiny("qwen2", max_position_embeddings=16384), *named, "prompt.max_tokens=4000")
    before = random.getstate()
    done = stage.play(*scripts, tokens=9000, problem=Problem("11", "", "", columns={"seed": 11}))
    assert random.getstate() == before and max(turns for _, _, turns in expected) > 1
    for completion, (shown, total, turns) in zip(done, expected, strict=True):
        episode = completion.episode
        texts = [episode.opening, *(one["content"] for one in episode.messages if one["role"] == "user")]
        assert (texts, episode.reward, episode.turns) == (
            ["\n".join(filter(None, pair)) for pair in shown],
            total,
            turns,
        )


def test_settings_reach_the_game():
    assert "between 1 and 77" in Gem(GUESS, max_number=77).reset(0)


@pytest.mark.parametrize(
    ("id", "settings", "message"),
    [
        (GUESS, {"max_numbr": 5}, "did you mean max_number"),
        ("game:Chess", {}, f"its games are .*{GUESS}"),
        ("rg:countdown", {}, "not one of GEM's games"),
        ("code:CodeContest", {}, "not one of GEM's games"),
    ],
)
def test_what_is_refused(id, settings, message):
    with pytest.raises(UserError, match=message):
        Gem(id, **settings)


@pytest.mark.slow
def test_a_real_model_trains_on_a_game(real_135m, tmp_path):
    short = ["train.steps=2", "rollout.prompts=2", "rollout.max_new_tokens=64", "eval.max_new_tokens=64", "eval.size=2"]
    folder = run_arguments(["experiment=gem", f"model.name={real_135m}", *short], tmp_path)
    assert any(row["grad_norm"] > 0 for row in metrics(folder)) and -1.1 <= results(folder)["Reward"] <= 1
