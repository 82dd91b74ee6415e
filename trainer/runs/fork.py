"""`train.fork`: start a new run from another run's checkpoint, as if the steps up to there had been its own."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from evaluation.files.keys import matches_any
from rewards.errors import UserError
from trainer.runs.checkpoint import damage, read_state
from trainer.runs.folder import FREE_KEYS, both_settings, metrics_lines
from trainer.runs.user_state import refuse_lost_state
from trainer.system.run_config import read_record

log = logging.getLogger(__name__)

# These parts of a checkpoint belong to a section of the config. A fork that changes the key starts them afresh.
OWNED_PARTS = {
    "method._target_": ("method", "method_unsaved", "method_weights", "method_optimizer"),
    "selector.name": ("selector", "selector_unsaved"),
    "kl.beta": ("kl_beta",),
    "kl.target": ("kl_beta",),
    "optim.name": ("optimizer",),
}
# These keys chose the problems in flight, and the next ones drew their tokens. A fork that changes one does that again.
CHOSEN_UNDER = ("seed", "curriculum.*", "selector.*", "rollout.prompts", "rollout.max_lag")
DRAWN_UNDER = ("rollout.*", "method.*")
# These keys say what the checkpoint's weights mean, so a fork must keep them.
FIXED_KEYS = ("command", "adapter.name", "adapter.rank", "adapter.alpha", "adapter.targets")


@dataclass(frozen=True)
class Fork:
    checkpoint: Path
    skipped: set[str]  # These parts of the checkpoint are not loaded.
    position: int  # The fork goes on from here in the stage's order of problems.
    draws_again: bool  # The tokens in flight were drawn in another way than the fork asks for.
    metrics: list[str]  # These are the other run's lines of metrics.jsonl up to the checkpoint.


def plan_fork(record: dict[str, Any]) -> Fork:
    """Check the checkpoint against the new run's `record`, and say how the two runs differ."""
    checkpoint = Path(record["train"]["fork"])
    where, parent = f"train.fork={checkpoint}", checkpoint.resolve().parents[1]
    if fault := damage(checkpoint):
        raise UserError(f"{where} is not a whole checkpoint ({fault}); name a run's checkpoints/step-N folder")
    stored, state = read_record(parent), read_state(checkpoint)
    metrics = metrics_lines(parent)[: state["step"]]
    if not stored or "run" not in stored or len(metrics) < state["step"]:
        raise UserError(f"{where} needs the config.yaml and metrics.jsonl of its run in {parent}; copy them too")
    if state["step"] >= record["run"]["steps"]:
        raise UserError(f"{where} is at step {state['step']}, which leaves no step to take; raise train.steps")

    before, after = both_settings(stored, record)
    changed = [key for key in dict.fromkeys([*before, *after]) if before.get(key) != after.get(key)]
    fixed = [key for key in changed if key in FIXED_KEYS]
    if stored["run"]["weights"] != record["run"]["weights"]:
        fixed.insert(0, "model.name")
    if "optim.name" not in changed and stored["run"]["kernels"]["optimizer"] != record["run"]["kernels"]["optimizer"]:
        fixed.append("hardware.optimizer")
    if fixed:
        raise UserError(f"{where} was made with {fixed[0]}={before[fixed[0]]}, which a fork must keep; set it so")

    skipped = {part for key in changed for part in OWNED_PARTS.get(key, ())}
    if other_data := stored["run"]["data_sha256"] != record["run"]["data_sha256"]:
        skipped |= {"selector", "selector_unsaved"}  # The selector's state describes the parent's problems.
    position, telling = state["position"], [key for key in changed if not matches_any(key, FREE_KEYS)]
    if "in_flight" in state and (other_data or any(matches_any(key, CHOSEN_UNDER) for key in telling)):
        skipped.add("in_flight")
        position = state["in_flight"]["position"]
    if not record["train"]["accept_edits"]:
        refuse_lost_state({name: part for name, part in state.items() if name not in skipped})
    shown = [key for key in changed if not matches_any(key, [*FREE_KEYS, "forked_at"]) or key == "train.steps"]
    differences = "; ".join(f"{key} ({before.get(key)!r}, now {after.get(key)!r})" for key in shown)
    differences += "; the content of data" if other_data else ""
    log.info("This run forks from %s, and differs from it in %s", parent, differences.lstrip("; ") or "nothing")
    if "optimizer" in skipped:
        log.warning("optim.name has changed, so the optimiser starts without the checkpoint's state")
    return Fork(checkpoint, skipped, position, any(matches_any(key, DRAWN_UNDER) for key in telling), metrics)
