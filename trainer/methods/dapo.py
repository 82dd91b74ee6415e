"""DAPO (arXiv 2503.14476): GRPO with a wider upper clip and a token average.

Its dynamic sampling serves any method, so it is the key `rollout.resample`, which `conf/method/dapo.yaml` sets.
"""

from dataclasses import dataclass

from trainer.methods.grpo import GRPO


@dataclass(frozen=True)
class DAPO(GRPO):
    clip_high: float = 0.28
    average: str = "token"
