"""Compare the trust regions, by the tokens that each would remove from the same update."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.diagnose.observer import loss_gradients, narrow
from trainer.methods import DPPO, GRPO, GSPO, Method, Quatro
from trainer.types import Batch, Completion, Scores

Arrays = dict[str, np.ndarray]
RULES = {"dppo": "DPPO", "ppo": "PPO", "gspo": "GSPO"}
QUANTILES = (0.0, 0.01, 0.1, 0.5, 0.9, 0.99, 1.0)
Q_EDGES = np.arange(11) / 10


class Rules:
    """The rule of the method that trains uses that method's settings. The other rules keep their defaults."""

    def __init__(self, method: Method, kl_penalty: bool) -> None:
        self.dppo = method if isinstance(method, DPPO) else DPPO()
        self.quatro = method if isinstance(method, Quatro) else Quatro()
        self.clips: dict[str, DPPO | GRPO | GSPO] = {
            "dppo": self.dppo,
            "ppo": GRPO(clip_low=0.2, clip_high=0.2),
            "gspo": method if isinstance(method, GSPO) else GSPO(),
        }
        # A KL penalty gives removed tokens a gradient too, so the update's own gradient then proves nothing.
        self.own: Any = method if hasattr(method, "removed") and not kl_penalty else None

    def look(self, scores: Scores, batch: Batch) -> dict[str, Tensor]:
        top_scores, top = narrow(self.dppo, scores, batch)
        seen = {
            "logp": scores.logp,
            "old_logp": batch.old_logp,
            "sampler_logp": batch.sampler_logp,
            "support_logp": top_scores.support_logp,
            "support_ids": top.support_ids,
            "sampler_support_logp": top.support_logp,
            "capped": self.dppo.loss_metrics(scores, batch)["capped"].bool(),
            "quatro_kl": batch.spread(self.quatro.loss_metrics(scores, batch)["kl"]),
        }
        for name, rule in self.clips.items():
            seen[f"{name}_removed"] = rule.removed(scores, batch)
            seen[f"{name}_gradient"] = loss_gradients(rule, scores, batch)[0]
        if self.own:
            seen["removed"] = self.own.removed(*narrow(self.own, scores, batch))
        return seen

    def metrics(self, arrays: Arrays) -> dict[str, Any]:
        """Return an update's part of per-update.json."""
        arrays = defaultdict(lambda: np.zeros(0, bool), arrays)  # Masking may have left the update no token.
        lengths, advantage = arrays["lengths"], np.repeat(arrays["advantages"], arrays["lengths"])
        logp, old, logq = (arrays[name].astype(float) for name in ("logp", "old_logp", "sampler_logp"))

        def by_sign(chosen: np.ndarray) -> dict[str, int]:
            return {
                "positive": int((chosen & (advantage > 0)).sum()),
                "negative": int((chosen & (advantage < 0)).sum()),
            }

        def gradients(removed: np.ndarray, gradient: np.ndarray) -> dict[str, int]:
            return {
                "removed": int(removed.sum()),
                "removed_with_gradient": int((removed & (gradient != 0) & np.isfinite(gradient)).sum()),
                "kept_with_gradient": int((~removed & (gradient != 0)).sum()),
            }

        removed = {name: arrays[f"{name}_removed"] for name in RULES}
        autograd = {name: gradients(removed[name], arrays[f"{name}_gradient"]) for name in RULES}
        if self.own:
            autograd["update"] = gradients(arrays["removed"], arrays["gradient"])
        kl = arrays["quatro_kl"][lengths.cumsum() - 1]
        return {
            "tokens": {"all": len(advantage), **by_sign(advantage != 0)},
            "removed": {name: by_sign(removed[name]) for name in RULES},
            "dppo_and_ppo": int((removed["dppo"] & removed["ppo"]).sum()),
            "ratio_cap_hits": int(arrays["capped"].sum()),
            "quatro": {"kl": float(kl.mean()) if len(kl) else None, "delta": self.quatro.delta},
            "quantiles": {
                "abs_p_minus_q": _quantiles(np.abs(np.exp(logp) - np.exp(logq))),
                "p_over_q": _quantiles(np.exp(logp - logq)),
                "p_over_old": _quantiles(np.exp(logp - old)),
            },
            "q_histogram": {
                "edges": Q_EDGES.tolist(),
                "all": _histogram(logq),
                **{name: _histogram(logq[removed[name]]) for name in RULES},
            },
            "autograd": autograd,
            "rules": {name: asdict(rule) for name, rule in {**self.clips, "quatro": self.quatro}.items()},
        }


def update_arrays(seen: dict[str, Tensor], completions: Sequence[Completion], numbers: dict[Completion, int]) -> Arrays:
    """Return what the observer saw, with the layout that says which completion each token belongs to."""
    return {
        "completions": np.array([numbers[completion] for completion in completions], int),
        "lengths": np.array([len(completion.ids) for completion in completions], int),
        "advantages": np.array([completion.advantage for completion in completions], np.float32),
        "tokens": np.array([token for completion in completions for token in completion.ids], int),
        **{name: values.numpy() for name, values in seen.items()},
    }


def drift(logp: Tensor, reference: Tensor) -> dict[str, float]:
    """Measure how far a sentinel has moved from the sampler, or from the initial policy."""
    logp, reference = logp.double(), reference.double()
    gaps = torch.abs(logp.exp() - reference.exp())
    return {
        "log_ratio": (logp - reference).sum().item(),
        "mean_abs_gap": gaps.mean().item(),
        "max_abs_gap": gaps.max().item(),
    }


def _quantiles(values: np.ndarray) -> dict[str, float | None]:
    return {f"{level:g}": float(np.quantile(values, level)) if len(values) else None for level in QUANTILES}


def _histogram(logq: np.ndarray) -> list[int]:
    return np.histogram(np.exp(logq).clip(max=1), Q_EDGES)[0].tolist()
