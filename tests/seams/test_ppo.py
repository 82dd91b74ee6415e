"""PPO against the sum that defines GAE, and against the PPO trainer of TRL 0.11."""

import ast
import subprocess
import sys
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from tests.parts import random_completions
from trainer.methods import PPO
from trainer.model.collate import collate
from trainer.types import Scores


def case(**settings):
    """Return a method with a random head, a batch that it has prepared, and scores that have moved since."""
    torch.manual_seed(0)
    method, batch = PPO(**settings), collate(random_completions(), torch.device("cpu"))
    method.start(8)
    torch.nn.init.normal_(method.head.weight)
    hidden, old = torch.randn(len(batch.tokens), 8), batch.sampler_logp
    with torch.no_grad():
        extra = method.prepare_rollout(batch, lambda function: function(Scores(old, None, None, hidden), batch))
    now = [(values + 0.3 * torch.randn_like(values)).requires_grad_() for values in (old, hidden)]
    return method, replace(batch, old_logp=old, extra=extra), Scores(now[0], None, None, now[1])


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.9, 0.8), (1.0, 0.0)])
def test_gae_is_the_weighted_mean_of_the_n_step_advantages(gamma, lam):
    _, batch, _ = case(gamma=gamma, gae_lambda=lam, whiten=False)
    expected = []
    for values, reward in zip(batch.extra["old_value"].split(batch.lengths.tolist()), batch.advantages, strict=True):
        for start in range(len(values)):
            left = len(values) - start
            partial = sum((1 - lam) * lam ** (n - 1) * gamma**n * values[start + n] for n in range(1, left))
            expected.append(partial + (lam * gamma) ** (left - 1) * reward - values[start])
    torch.testing.assert_close(batch.extra["advantage"], torch.stack(expected))
    torch.testing.assert_close(batch.extra["return"], torch.stack(expected) + batch.extra["old_value"])


@pytest.fixture(scope="module")
def peer(tmp_path_factory):
    """Later releases of TRL have no PPO, so take the functions from that release's wheel, without installing it."""
    folder = tmp_path_factory.mktemp("peer")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", str(folder), "trl==0.11.4"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("needs to download trl 0.11.4")
    wanted = {"compute_advantages", "loss", "masked_mean", "masked_var", "masked_whiten", "clip_by_value"}
    space = {"torch": torch, "entropy_from_logits": lambda logits: logits, "flatten_dict": dict}
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        for file in ("trl/core.py", "trl/trainer/ppo_trainer.py"):
            for node in ast.walk(ast.parse(wheel.read(file))):
                if isinstance(node, ast.FunctionDef) and node.name in wanted:
                    exec(f"from __future__ import annotations\n{ast.unparse(node)}", space)
    return SimpleNamespace(**space)


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (0.97, 0.95)])
def test_the_advantages_the_loss_and_its_gradient_are_those_of_trl(peer, gamma, lam):
    method, batch, scores = case(gamma=gamma, gae_lambda=lam)
    settings = {
        "cliprange": 0.2,
        "cliprange_value": 0.2,
        "vf_coef": 0.1,
        "ratio_threshold": 10,
        "whiten_rewards": False,
    }
    trainer = SimpleNamespace(config=SimpleNamespace(gamma=gamma, lam=lam, **settings))

    def padded(values):
        return pad_sequence(values.split(batch.lengths.tolist()), batch_first=True)

    mask = padded(torch.ones(len(batch.tokens)))
    rewards = torch.zeros_like(mask).scatter(1, batch.lengths[:, None] - 1, batch.advantages[:, None])
    values, advantages, returns = peer.compute_advantages(trainer, padded(batch.extra["old_value"]), rewards, mask)
    torch.testing.assert_close(batch.extra["advantage"], advantages[mask.bool()])
    torch.testing.assert_close(batch.extra["return"], returns[mask.bool()])

    now = padded(method.values(scores, batch)), padded(scores.logp)
    *parts, stats = peer.loss(trainer, padded(batch.old_logp), values, mask, *now, mask, advantages, returns)
    assert stats["policy"]["clipfrac"] > 0 and stats["val"]["clipfrac"] > 0
    ours, inputs = method.loss(scores, batch).mean(), [scores.logp, scores.hidden, *method.parameters()]
    torch.testing.assert_close(ours, sum(parts))
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(sum(parts), inputs))
