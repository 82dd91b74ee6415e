"""The examples' maths, each against a derivation that shares no code with it."""

import ast
import itertools
import random
import statistics

import pytest
import torch

from tests.parts import gradients, learner_and_sampler, random_completions
from tests.seams.support import EXAMPLES, group
from trainer import methods, selection
from trainer.selection import Pool
from trainer.types import Problem

NAMES = ("high_entropy", "pass_at_k_training", "running_baseline", "length_aware", "by_difficulty")
high_entropy, pass_at_k, running_baseline, length_aware, by_difficulty = map(__import__, NAMES)
PUBLIC = {
    "trainer.methods": methods.__all__,
    "trainer.selection": selection.__all__,
    "trainer.types": ["Batch", "GradedGroup", "Problem", "Scores"],
}


@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_short_and_imports_only_public_names(name):
    text = (EXAMPLES / f"{name}.py").read_text()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if node.module.startswith(("trainer", "rewards", "evaluation"))]
    assert len(text.splitlines()) <= 60 and ours
    assert all(alias.name in PUBLIC[node.module] for node in ours for alias in node.names)


def test_high_entropy_is_the_policy_gradient_of_the_top_fifth_of_the_updates_tokens(tiny):
    learner, _ = learner_and_sampler(tiny(), "train.micro_batch_tokens=20")
    learner.method, completions = high_entropy.HighEntropy(), random_completions()
    generator = torch.Generator().manual_seed(0)
    for completion in completions:
        completion.token_entropies = torch.rand(len(completion.ids), generator=generator)
    learner.gradient(completions)
    ours, terms = gradients(learner.policy.model), []
    learner.zero_grad()
    for completion in completions:
        logits = learner.policy.model(torch.tensor([[*completion.prompt, *completion.ids]])).logits[0]
        logp = logits[len(completion.prompt) - 1 : -1].log_softmax(1)[range(len(completion.ids)), completion.ids]
        terms += zip(completion.token_entropies.tolist(), -completion.advantage * logp, strict=True)
    top = sorted(terms, key=lambda term: -term[0])[: -(-len(terms) // 5)]
    (sum(loss for _, loss in top) / len(top)).backward()
    torch.testing.assert_close(ours, gradients(learner.policy.model), atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("k", [1, 2, 4, 6])
def test_pass_at_k_advantages_are_the_mean_z_score_of_every_subset(k):
    for right in range(7):
        correct = [1] * right + [0] * (6 - right)
        passes = {subset: max(correct[index] for index in subset) for subset in itertools.combinations(range(6), k)}
        mean, deviation = statistics.fmean(passes.values()), statistics.pstdev(passes.values()) or 1
        expected = [
            statistics.fmean((passed - mean) / deviation for subset, passed in passes.items() if index in subset)
            for index in range(6)
        ]
        assert pass_at_k.PassAtK(k=k).group_advantages([group(correct)])[0].tolist() == pytest.approx(expected)


def test_the_running_baseline_is_a_discounted_sum_of_that_prompts_earlier_rewards():
    method, draw, history = running_baseline.RunningBaseline(), random.Random(0), {"a": [], "b": []}
    for _ in range(20):
        id, reward = draw.choice("ab"), draw.random()
        earlier = history[id]
        baseline = 0.5 * 0.75 ** len(earlier) + sum(0.25 * 0.75**age * old for age, old in enumerate(reversed(earlier)))
        assert method.group_advantages([group([reward], id=id)])[0].item() == pytest.approx(reward - baseline)
        earlier.append(reward)


def test_length_aware_advantages_match_a_worked_case():
    # The solved lengths are 10, 20 and 60, with a mean of 30 and a span of 50. The last completion was cut off.
    mixed = group([1, 1, 1, 0, 1], [10, 20, 60, 2, 99], [False] * 4 + [True])
    all_right, all_wrong = group([1, 1], [10, 30]), group([0, 0], [10, 30])
    first, second, third = length_aware.LengthAware().group_advantages([mixed, all_right, all_wrong])
    assert first.tolist() == pytest.approx([0.28, 0.24, 0.08, -0.8, 0.2])
    assert second.tolist() == pytest.approx([0.1, -0.1]) and third.tolist() == [0, 0]


def test_the_selector_moves_up_one_level_after_each_window_that_reaches_the_mark():
    problems = [Problem(str(index), "", "", columns={"level": f"Level {index % 3}"}) for index in range(12)]
    selector, levels = by_difficulty.ByDifficulty(window=8), []
    for step, right in enumerate([1, 2, 2, 2, 0, 0, 4, 4, 4, 4, 4]):  # Two steps of four answers make a window.
        chosen = selector.select(Pool(problems, 1, step, random.Random(step), list), 3)
        (level,) = {problem.columns["level"] for problem in chosen}
        assert len({problem.id for problem in chosen}) == 3
        levels.append(int(level[-1]))
        selector.observe([group([1] * right + [0] * (4 - right))])
    assert levels == [0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2]
