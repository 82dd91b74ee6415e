"""The RL methods, each in a file of its own. None imports torch, so a config is quick to check."""

from trainer.methods.cispo import CISPO
from trainer.methods.dapo import DAPO
from trainer.methods.distill import Distill
from trainer.methods.dppo import DPPO
from trainer.methods.dr_grpo import DrGRPO
from trainer.methods.grpo import GRPO
from trainer.methods.gspo import GSPO
from trainer.methods.importance_sampling import ImportanceSampling
from trainer.methods.ppo import PPO
from trainer.methods.protocol import Hooks, Measure, Method
from trainer.methods.quatro import Quatro
from trainer.methods.score_centering import ScoreCentering

__all__ = [
    "CISPO",
    "DAPO",
    "DPPO",
    "GRPO",
    "GSPO",
    "PPO",
    "Distill",
    "DrGRPO",
    "Hooks",
    "ImportanceSampling",
    "Measure",
    "Method",
    "Quatro",
    "ScoreCentering",
]
