"""`rollout.max_lag`: which tokens each step draws and trains on, and what a checkpoint keeps of the rest."""

import json
import logging
import random
import sys
from dataclasses import replace
from functools import partial
from itertools import combinations_with_replacement, pairwise
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.core.test_ranks import TORCHRUN, launch
from tests.lag.support import EPISODES, LAG, UNEVEN, Counting, Slow, rollouts
from tests.oracle import drawn_logp
from tests.parts import SMALL_EVAL, assert_same_run, learner_and_sampler, metrics, run
from tests.seams.support import IDEAS
from tests.vllm_sampler.support import wide
from tests.vllm_sampler.test_stand_in import installed, no_report  # noqa: F401
from trainer.collect.groups import group_seed
from trainer.commands import train
from trainer.errors import StepFailed
from trainer.learn.micro_batches import MicroBatcher
from trainer.sampler import FastSampler, Request, Sampling
from trainer.sampler.protocol import Meter, idle_share
from trainer.system.ranks import Ranks
from trainer.system.stopping import Stopper
from trainer.types import Completion

pytestmark = pytest.mark.usefixtures("installed")

STAGES = "curriculum.stages=[{steps:3,max_new_tokens:30},{steps:2,prompts:2}]"
SETUPS = {
    "episodes": EPISODES,
    "one turn": UNEVEN,
    "C++ with few rows": [*UNEVEN, "hardware.kernels=cpu", "hardware.sample_rows=5"],
    "plain path": [*UNEVEN, "model.fast=false"],
    "vLLM": [*UNEVEN, "rollout.sampler=vllm", "rollout.group_size=2"],
    "episodes on the plain path": [*EPISODES, "model.fast=false"],
    "episodes on vLLM": [*EPISODES, "rollout.sampler=vllm", "rollout.group_size=2"],
    "stages": [*(key for key in UNEVEN if "train.steps" not in key), "train.steps=null", STAGES],
}
MORE = {
    "bf16 with a support": [*UNEVEN, "hardware.precision=bf16", "method=score_centering", "method.support_size=4"],
    "dynamic sampling": [*UNEVEN, "method=dapo", "reward.functions=[tests.parts.odd_golds_only]"],
    "replay": [*UNEVEN, *IDEAS["replay"]],
    "PPO with a KL penalty": [*UNEVEN, "method=ppo", "kl.beta=0.1", "adapter=lora"],
    "evaluations": [*EPISODES, *SMALL_EVAL, "eval.max_new_tokens=40", "eval.every=1"],
}


def slow_but(quick, names):
    return [pytest.param(name, marks=() if name == quick else pytest.mark.slow) for name in names]


def column(folder, name):
    return [row[name] for row in metrics(folder)]


@pytest.fixture
def trained_on(monkeypatch):
    """The rollouts that the steps of a run learn from."""
    seen, update = [], train.update
    monkeypatch.setattr(train, "update", lambda learner, one, *rest: seen.append(one) or update(learner, one, *rest))
    return seen


@pytest.mark.parametrize("name", slow_but("one turn", SETUPS))
def test_under_fixed_weights_each_step_gets_the_completions_that_it_would_get_without_lag(
    tiny,
    tmp_path,
    name,
):
    waiting = run(wide(tiny), tmp_path / "waiting", *SETUPS[name], "optim.lr=0")
    carried = run(wide(tiny), tmp_path / "carried", *SETUPS[name], "optim.lr=0", LAG)
    for key in ("batch_sha256", "reward", "truncated", "completion_length"):
        assert column(carried, key) == column(waiting, key)
    assert column(carried, "entropy") == pytest.approx(column(waiting, "entropy"), rel=1e-4)
    assert column(carried, "lag_max") == ([0, 1, 2, 0, 1] if name == "stages" else [0, 1, 2, 2, 2])
    assert any(len(set(versions)) > 1 for versions in rollouts(carried).versions)
    assert not Counting.open


def test_long_completions_are_trained_on_as_often_as_short_ones_and_no_step_waits_for_them(
    tiny, tmp_path, monkeypatch, trained_on
):
    cap, drawn, longest_waits = 300, {}, []

    def generate(self, requests, sampling):
        """A completion's seed fixes its length, which follows a Pareto distribution."""
        longest_waits.append(0)
        for index, request in enumerate(requests):
            length = drawn[request.seed] = min(round(12 * random.Random(request.seed).paretovariate(0.8)), cap)
            count = min(length, request.end) - len(request.start)
            longest_waits[-1] = max(longest_waits[-1], count)
            yield index, Completion(request.prompt, [70] * count, length > request.end, -torch.ones(count))

    monkeypatch.setattr(FastSampler, "generate", generate)
    keys = [f"rollout.max_new_tokens={cap}", "rollout.prompts=10", "rollout.group_size=8", "train.steps=8"]
    run(tiny(), tmp_path, *keys, "reward.functions=[tests.parts.constant]", LAG)
    completions = [[one for group in rollout.groups for one in group.completions] for rollout in trained_on]
    assert sorted(len(one.ids) for step in completions for one in step) == sorted(drawn.values())
    assert all(len({group.problem.id for group in rollout.groups}) == 10 for rollout in trained_on)
    assert all(max(len(one.ids) for one in step) == cap for step in completions)
    assert longest_waits == [cap] + [cap // 3] * 7
    for step, trained in enumerate(completions[2:], start=3):
        for one in trained:
            shares = [step - 3] * 100 + [step - 2] * 100 + [step - 1] * 100
            assert one.versions.tolist() == shares[: len(one.ids)]


@pytest.mark.parametrize("name", slow_but("one turn", ["one turn", "episodes", "vLLM", "plain path"]))
def test_q_is_the_probability_under_the_version_that_a_token_records(
    tiny,
    tmp_path,
    trained_on,
    name,
):
    """It follows that the cache of a carried completion was rebuilt under the new weights."""
    run(wide(tiny), tmp_path, *SETUPS[name], LAG, "optim.lr=1e-2", "checkpoint.every=1", "checkpoint.keep=9")
    models = [AutoModelForCausalLM.from_pretrained(wide(tiny)).requires_grad_(False) for _ in range(5)]
    for step in range(1, 5):
        models[step].load_state_dict(load_file(tmp_path / f"checkpoints/step-{step}/weights.safetensors"), strict=False)
    for rollout in trained_on[2:]:
        gaps = []
        for one in (one for group in rollout.groups for one in group.completions):
            by_version = torch.stack([drawn_logp(model, one) for model in models])
            expected = by_version[one.versions.long(), range(len(one.ids))]
            torch.testing.assert_close(one.of_trained(one.sampler_logp), one.of_trained(expected), atol=5e-4, rtol=0)
            gaps.append((expected - by_version[rollout.step - 1]).abs().max())
        assert max(gaps) > 0.1


@pytest.mark.parametrize("name", slow_but("episodes", [*SETUPS, *MORE]))
def test_a_run_that_stops_after_every_step_ends_with_the_same_weights(tiny, tmp_path, name):
    keys = [*(SETUPS | MORE)[name], LAG]
    whole = run(wide(tiny), tmp_path / "whole", *keys)
    for step in range(1, 5):
        run(wide(tiny), tmp_path / "resumed", *keys, f"train.stop_after={step}")
        assert not Counting.open
    assert_same_run(whole, run(wide(tiny), tmp_path / "resumed", *keys))
    assert rollouts(whole).equals(rollouts(tmp_path / "resumed"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one turn", "episodes"])
def test_a_stop_in_the_middle_of_any_step_loses_nothing_in_flight(tiny, tmp_path, monkeypatch, name):
    keys, looks, patience = [*SETUPS[name], LAG], [0], [10**9]

    def interrupted(self):
        looks[0] += 1
        return looks[0] > patience[0]

    monkeypatch.setattr(Stopper, "interrupted", interrupted)
    whole, total, stopped_after = run(tiny(), tmp_path / "whole", *keys), looks[0], set()
    for share in (0.5, 0.7, 0.85):
        looks[0], patience[0] = 0, share * total
        stopped_after.add(len(metrics(run(tiny(), tmp_path / str(share), *keys))))
        patience[0] = 10**9
        assert_same_run(whole, run(tiny(), tmp_path / str(share), *keys))
    assert len(stopped_after - {0, 5}) >= 2


@pytest.mark.slow
def test_a_run_goes_on_once_its_environment_works_again(tiny, tmp_path, monkeypatch):
    keys = [*EPISODES, "rollout.max_lag=1", "rollout.max_turns=2", "rollout.prompts=8", "train.steps=3"]
    keys += ["rollout.env=tests.lag.support.Outage", f"+rollout.env_args.flag={tmp_path / 'down'}", "seed=0"]
    (tmp_path / "down").write_text(" ".join(str(group_seed((0, 2), number)) for number in range(8)))
    with monkeypatch.context() as patch, pytest.raises(StepFailed, match="failed in every one"):
        patch.setattr("trainer.collect.carry.pause_at", lambda *_: None)  # The second step's episodes end early.
        run(tiny(), tmp_path / "run", *keys)
    (tmp_path / "down").write_text("")
    assert column(run(tiny(), tmp_path / "run", *keys), "env/failed") == [0, 0, 0]


def test_an_answer_that_a_later_step_needs_is_worked_out_during_the_update(tiny, tmp_path, monkeypatch):
    update = train.update
    monkeypatch.setattr(train, "update", lambda *arguments: (update(*arguments), Slow.updated.set())[0])
    monkeypatch.setattr(Slow, "first_seeds", {group_seed((0, 1), number) for number in range(3)})
    keys = ["rollout.env=tests.lag.support.Slow", "rollout.max_turns=2", "train.steps=2", "rollout.max_lag=1", "seed=0"]
    assert column(run(tiny(), tmp_path, *EPISODES, *keys), "env/failed") == [0, 0]


@pytest.mark.slow
def test_groups_begin_again_if_their_environment_does_not_repeat_itself(tiny, tmp_path, caplog):
    keys = [*EPISODES, LAG, "rollout.env=tests.lag.support.Unrepeatable"]
    run(tiny(), tmp_path, *keys, "train.stop_after=2")
    with caplog.at_level(logging.WARNING):
        table = rollouts(run(tiny(), tmp_path, *keys))
    assert "such groups begin again" in caplog.text and not Counting.open
    assert len(third := table[table.step == 3]) == 12 and {min(versions) for versions in third.versions} == {2}


@pytest.mark.slow
def test_a_fork_takes_over_the_work_in_flight_or_draws_its_problems_again(tiny, tmp_path):
    keys = [*UNEVEN, "checkpoint.every=2", "checkpoint.keep=9"]
    parent = run(tiny(), tmp_path / "parent", *keys, LAG)
    fork = [*keys, f"train.fork={parent}/checkpoints/step-2"]
    assert_same_run(parent, run(tiny(), tmp_path / "same", *fork, LAG, "rollout.sampler=builtin"))
    for number, change in enumerate(["rollout.max_lag=0", "rollout.temperature=0.7"]):
        table = rollouts(run(tiny(), tmp_path / str(number), *fork, LAG, change))
        assert table.problem_id.tolist() == rollouts(parent).problem_id.tolist()
        assert min(min(versions) for versions in table[table.step > 2].versions) == 2


def test_carried_rows_fill_the_sampler_although_few_of_them_share_a_prompt(tiny):
    sampler, meter = learner_and_sampler(tiny(), "hardware.sample_rows=16")[1], Meter()
    carried = [Request((number, 1), number, 8, start=(2, 3)) for number in range(2, 18)]
    new = [Request((1, 1), seed, 8) for seed in range(8)]
    sampler.refresh()
    next(sampler.generate([*carried, *new], Sampling(32, meter=meter)))
    assert meter.slots == 16


def test_the_largest_share_of_an_update_is_as_small_as_any_cuts_can_make_it():
    draws = random.Random(0)
    for _ in range(200):
        sizes, ranks = [draws.choice([1, 5, 40, 300]) for _ in range(draws.randrange(8))], draws.randint(1, 4)
        shares = [Ranks.share(SimpleNamespace(rank=rank, size=ranks), sizes, sizes) for rank in range(ranks)]
        every_cut = combinations_with_replacement(range(len(sizes) + 1), ranks - 1)
        least = min(max(sum(sizes[a:b]) for a, b in pairwise([0, *cuts, len(sizes)])) for cuts in every_cut)
        assert sum(shares, []) == sizes and max(map(sum, shares)) == least


@pytest.mark.parametrize("packs", [True, False])
def test_long_prompts_count_in_the_ranks_shares(packs):
    examples = [Completion((n,) * 2000, [0] * (700 if n == 31 else 20)) for n in range(32)]
    for rank in range(8):
        ranks = SimpleNamespace(rank=rank, size=8, sharded=False)
        ranks.share = partial(Ranks.share, ranks)
        parts = MicroBatcher(ranks, 4096).split(examples, SimpleNamespace(packs=lambda exact: packs))
        assert sum(map(len, parts)) == 4


def test_slots_are_idle_until_the_slowest_rank_has_finished():
    first, second = Meter(), Meter()
    for length in range(4):  # Its four completions have 1, 2, 3 and 4 tokens.
        first.count(4 - length)
    second.count(2, steps=2)
    assert idle_share([first]) == 1 - 10 / 16 and idle_share([first, second]) == 1 - 14 / 24
    assert idle_share([replace(first, steps=0)]) is None


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_ranks_do_not_change_the_batches_and_a_run_resumes_on_any_number_of_them(tiny, tmp_path, strategy):
    for name in RANKED:
        run(tiny(), tmp_path / f"{name}-from-one", *RANKED[name], "train.stop_after=2")
    done = launch([*TORCHRUN, "-m", __name__, json.dumps([str(tiny()), str(tmp_path), strategy])])
    assert done.returncode == 0, done.stderr[-6000:]
    for name, keys in RANKED.items():
        assert_same_run(tmp_path / name, tmp_path / f"{name}-resumed")
        alone = column(run(tiny(), tmp_path / f"{name}-alone", *keys), "batch_sha256")
        run(tiny(), tmp_path / f"{name}-to-one", *keys)
        for folder in (name, f"{name}-from-one", f"{name}-to-one"):
            assert column(tmp_path / folder, "batch_sha256") == alone


GENTLE = [LAG, "optim.eps=1e-2"]  # With this eps, the order in which gradients are added moves no draw.
RANKED = {"turn": [*UNEVEN, *GENTLE], "episodes": [*EPISODES, *GENTLE], "idle": [*UNEVEN, *GENTLE, "rollout.prompts=1"]}
RANKED["idle"] += ["train.minibatches=1"]

if __name__ == "__main__":
    from pathlib import Path

    from trainer.system.ranks import Ranks

    Ranks.close = lambda self: None  # The runs share one process group.
    model, parent, strategy = json.loads(sys.argv[1])
    STOP = ["train.stop_after=2"]
    for name, keys in RANKED.items():
        for suffix, more in (("", []), ("-resumed", STOP), ("-resumed", []), ("-from-one", []), ("-to-one", STOP)):
            run(model, Path(parent, name + suffix), *keys, *more, f"hardware.strategy={strategy}")
