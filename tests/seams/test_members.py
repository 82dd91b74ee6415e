"""A method's optional members, the prompt selectors and `train.fork`."""

import json
import random
import shutil
from collections import Counter, defaultdict
from dataclasses import dataclass

import pytest
import torch

from rewards.errors import UserError
from tests.parts import (
    PATHS,
    SMALL_EVAL,
    assert_same_run,
    gradients,
    learner_and_sampler,
    metrics,
    random_completions,
    results,
    run,
)
from tests.seams.support import IDEAS, Tempered, group
from trainer.methods import GRPO, GSPO
from trainer.preflight.probe import TOLERANCES
from trainer.selection import Middling, Pool
from trainer.types import Problem

CALLS = []


def mine(name):
    return ["method=grpo", f"method._target_={__name__}.{name}"]


@dataclass(frozen=True)
class Exploring(GRPO):
    """It inherits `can_skip`, which its own loss makes untrue."""

    uses_hidden = True

    def loss(self, scores, batch):
        return super().loss(scores, batch) - scores.entropy + scores.hidden[:, 0]


def oracle(model, completions, bonus, hidden):
    """Leave GRPO's gradient at the first update, with an entropy bonus, by transformers and autograd alone."""
    for one in completions:
        states = []
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, given, to=states: to.append(given[0])):
            logits = model(torch.tensor([[*one.prompt, *one.ids]])).logits
        rows = slice(len(one.prompt) - 1, -1)
        policy = torch.distributions.Categorical(logits=logits[0, rows].float() / 0.7)
        losses = -one.advantage * policy.log_prob(torch.tensor(one.ids)) - bonus * policy.entropy()
        ((losses + hidden * states[0][0, rows, 0]).mean() / len(completions)).backward()


CASES = [
    ("qwen2", "torch", "none", "fp32"),
    ("qwen2", "cpu", "lora", "bf16"),
    ("gemma3n", "torch", "none", "fp32"),
    *((kind, kernels, "lora", "fp32") for kind, kernels in PATHS),
    *(("llama", kernels, "none", precision) for kernels, precision in (("torch", "bf16"), ("torch", "fp16"))),
    ("llama", "cpu", "none", "bf16"),
    ("qwen2", "triton", "none", "fp32"),
    ("qwen2", "triton", "lora", "fp32"),
]


@pytest.mark.parametrize(
    ("kind", "kernels", "adapter", "precision"),
    [*CASES[:3], *(pytest.param(*case, marks=pytest.mark.slow) for case in CASES[3:])],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter warns about lanes that a mask hides.
def test_entropy_and_hidden_states_have_true_gradients(tiny, monkeypatch, kind, kernels, adapter, precision):
    if kernels == "triton" and torch.cuda.is_available():
        pytest.skip("this case needs Triton's interpreter")
    monkeypatch.setattr("trainer.kernels.choice.failing_kernels", lambda *_: {})  # No kernel may be replaced.
    keys = [f"hardware.kernels={kernels}", f"adapter={adapter}", "rollout.temperature=0.7", "method=grpo"]
    learner, _ = learner_and_sampler(tiny(kind), *keys, f"hardware.precision={precision}", "train.entropy_bonus=30")
    learner.stepper.scaler = torch.amp.GradScaler("cpu", init_scale=64.0, enabled=precision == "fp16")
    model, completions = learner.policy.model, random_completions()
    for completion in completions[:6]:
        completion.advantage = 0.0

    def flat(scale=1.0):
        found = torch.cat([gradient.flatten() for gradient in gradients(model).values()]) / scale
        learner.zero_grad()
        return found

    for method, bonus, hidden in ((GRPO(), 30, 0), (Exploring(), 1, 1)):
        learner.method, learner.entropy_bonus = method, bonus * (not hidden)
        learner.gradient(completions)
        ours = flat(learner.stepper.scaler.get_scale())
        oracle(model, completions, bonus, hidden)
        expected = flat()
        oracle(model, completions, 0, 0)
        limit = TOLERANCES[precision].rerun * expected.norm()
        assert (ours - expected).norm() < limit < (flat() - expected).norm() / 4


def test_a_hook_sees_only_the_trained_tokens_and_its_values_reach_their_own(tiny):
    class Marks(GRPO):
        def prepare_update(self, batch, measure):
            return {"token": batch.tokens, "logp": measure(lambda scores, _: scores.logp)}

        def loss(self, scores, batch):
            assert batch.extra["token"].equal(batch.tokens)
            torch.testing.assert_close(batch.extra["logp"], scores.logp.detach())
            CALLS.append(len(batch.tokens))
            return super().loss(scores, batch)

    learner, _ = learner_and_sampler(tiny(), "train.micro_batch_tokens=20")
    learner.method, completions = Marks(), random_completions()
    for completion in completions:
        completion.trained = [index % 3 != 0 for index in range(len(completion.ids))]
    CALLS.clear()
    learner.gradient(completions)
    assert len(CALLS) > 1 and sum(CALLS) == sum(completion.trained_tokens for completion in completions)


class Counting(GRPO):
    steps = 0

    def advantages(self, rewards):
        object.__setattr__(self, "steps", self.steps + 1)
        return super().advantages(rewards) * self.steps


class Global(GRPO):
    def advantages(self, rewards):
        CALLS.append(None)
        return super().advantages(rewards) * len(CALLS)


class Module(Tempered):
    count = 0

    def advantages(self, rewards):
        self.count += 1
        return super().advantages(rewards)


@dataclass(slots=True)
class Slotted:
    clip_low: float
    clip_high: float
    average: str
    start: float = 0.0  # This is a setting, and not the hook of that name.
    support_size = 0

    def advantages(self, rewards):
        self.start += 1
        return rewards

    def loss(self, scores, batch):
        return -batch.token_advantages * scores.logp


class Mismeasures(GRPO):
    def prepare_update(self, batch, measure):
        return {"value": measure(lambda scores, batch: batch.advantages)}


class Halves:
    def select(self, pool, count):
        CALLS.extend(chosen := [problem for _ in range(count) for problem in pool.in_order(2)])
        return chosen[::2]


def test_in_order_hands_out_each_problem_once_an_epoch_however_it_is_called(tiny, tmp_path):
    CALLS.clear()
    keys = [f"selector.name={__name__}.Halves", "rollout.prompts=2", "train.steps=5", "train.accept_edits=true"]
    run(tiny(), tmp_path, *keys, "train.stop_after=2")
    run(tiny(), tmp_path, *keys)
    assert len({problem.id for problem in CALLS[:10]}) == len({problem.id for problem in CALLS[10:]}) == 10


class Unreadable(GRPO):
    def state_dict(self):
        return {"seen": defaultdict(list)}

    def load_state_dict(self, state): ...


class Sequences(GSPO):
    def group_advantages(self, groups):
        return [one.entropies for one in groups]


class TooFew(GRPO):
    def group_advantages(self, groups):
        return [one.rewards[1:] for one in groups]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "state"), [("Module", "count"), ("Counting", "steps"), ("Global", "CALLS"), ("Slotted", "start")]
)
def test_state_without_state_dict_is_never_lost_silently(tiny, tmp_path, caplog, monkeypatch, name, state):
    run(tiny(), tmp_path, *mine(name), "train.stop_after=1")
    assert f"{name} changes {state} as it runs" in caplog.text
    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"{name} changes {state}.*accept_edits"):
        patch.delattr("trainer.model.build.load_model")
        run(tiny(), tmp_path, *mine(name))
    assert results(run(tiny(), tmp_path, *mine(name), "train.accept_edits=true"))["finished"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (mine("Unreadable"), "state_dict.. holds a .*(defaultdict|list)"),
        (mine("Sequences"), "batch.token_advantages"),
        (mine("Mismeasures"), "gave to measure failed.*one row for each token"),
        (mine("TooFew"), "a number for each of its 4 completions"),
        (["rollout.group_size=1"], "rollout.group_size=1 leaves.*method=ppo"),
        (["method=ppo", "rollout.group_size=1", "rollout.resample=2"], "rollout.resample"),
        (["method=ppo", "command=diagnose"], "PPO has prepare_rollout"),
        (["selector.name=midling"], "selector.name=midling must be in_order, middling"),
        (["selector.name=middling", "+selector.args.sharp=1"], "selector.args.*sharp"),
        (["selector.name=middling", "reward.verifier=none"], "needs a pass rate"),
    ],
)
def test_a_mistake_is_named(tiny, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        run(tiny(), tmp_path, *keys)


def test_middling_draws_in_proportion_to_its_weights_and_retires_what_is_solved():
    selector, problems = Middling(sharpness=2.0), [Problem(name, "", "") for name in ("half", "none", "all", "new")]

    def draw(count, seed):
        return [one.id for one in selector.select(Pool(problems, 1, 1, random.Random(seed), list), count)]

    draw(1, 0)
    selector.observe([group([1, 0] * 4, id="half"), group([0] * 8, id="none"), group([1] * 8, id="all")])
    rate = torch.linspace(0, 1, 10_001, dtype=torch.float64)
    likelihoods = {"half": (rate * (1 - rate)) ** 4, "none": (1 - rate) ** 8, "all": rate**8, "new": rate**0}
    weights = {id: ((one * rate * (1 - rate)).sum() / one.sum()).item() ** 2 for id, one in likelihoods.items()}
    drawn = Counter(draw(1, seed)[0] for seed in range(4000))
    for id, weight in weights.items():
        assert drawn[id] / 4000 == pytest.approx(weight / sum(weights.values()), abs=0.025)
    selector.observe([group([1] * 8, id="all")])
    assert all(sorted(draw(3, seed)) == ["half", "new", "none"] for seed in range(50)) and draw(4, 0)[-1] == "all"


def test_a_replayed_completion_is_stale(tiny, tmp_path):
    first, second = metrics(run(tiny(), tmp_path, *IDEAS["replay"], "train.minibatches=1"))
    assert "trust/stale_gap" not in first and (second["lag"], second["lag_max"]) == (pytest.approx(0.5, abs=0.1), 1)
    assert second["trust/stale_gap"] > 100 * second["trust/sampler_gap"]


KEPT = ["train.steps=4", "checkpoint.every=2", "optim.schedule=cosine"]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "keys",
    [
        [*IDEAS["ppo"], "hardware.precision=bf16"],
        [*SMALL_EVAL, "kl.beta=0.01", "kl.target=0.001", "adapter=lora", *IDEAS["replay"]],
        ["command=sft", "sft.batch_size=2", "sft.holdout=2"],
    ],
)
def test_a_fork_that_changes_nothing_ends_as_its_parent_did_and_outlives_it(tiny, tmp_path, keys):
    parent = run(tiny(), tmp_path / "parent", *KEPT, *keys)
    fork = [*KEPT, *keys, f"train.fork={parent}/checkpoints/step-2"]
    run(tiny(), tmp_path / "fork", *fork, "train.max_seconds=1e-9")
    shutil.rmtree(parent / "checkpoints")
    assert_same_run(parent, run(tiny(), tmp_path / "fork", *fork))
    assert results(tmp_path / "fork") == results(parent)


def test_a_fork_with_other_settings_is_an_ablation_from_a_shared_start(tiny, tmp_path, caplog):
    parent = run(tiny(), tmp_path / "parent", *KEPT, "kl.beta=0.01")
    fork = [*KEPT, f"train.fork={parent}/checkpoints/step-2"]
    with caplog.at_level("INFO"):
        rows = metrics(run(tiny(), tmp_path / "fork", *fork, "method=ppo", "kl.beta=0.5"))
    assert "kl.beta (0.01, now 0.5)" in caplog.text
    before = metrics(parent)
    assert rows[:2] == before[:2] and rows[2]["batch_sha256"] == before[2]["batch_sha256"]
    assert rows[2]["kl_beta"] == 0.5 and rows[3]["batch_sha256"] != before[3]["batch_sha256"]
    for key, message in (("adapter=lora", "adapter.name=none"), ("train.steps=2", "no step to take")):
        with pytest.raises(UserError, match=message):
            run(tiny(), tmp_path / "refused", *fork, key)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "by_token", "high_entropy", "replay", "own_parameters"])
def test_preflight_passes_in_bf16(tiny, tmp_path, name):
    folder = run(tiny(), tmp_path, *IDEAS[name], "command=preflight", "hardware.precision=bf16")
    checks = json.loads((folder / "preflight.json").read_text())["checks"]
    assert "training step" in [check["name"] for check in checks if check["status"] == "pass"]


@pytest.mark.slow
def test_a_saved_batch_keeps_its_entropies(tiny, tmp_path):
    first = run(tiny(), tmp_path / "first", "command=diagnose")
    again = run(tiny(), tmp_path / "again", "command=diagnose", f"diagnose.batch={first}", *IDEAS["high_entropy"])
    assert results(again)["finished"]
