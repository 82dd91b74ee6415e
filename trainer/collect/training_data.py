"""Load the problems that an RL run trains on and is evaluated on, and keep the two apart."""

from dataclasses import dataclass, replace
from typing import Any

from rewards.errors import UserError
from trainer.collect.build import build_evaluator, build_rewarder, try_verifiers
from trainer.collect.evaluator import Evaluator
from trainer.data.curriculum import Stage, plan_stages, without_shared
from trainer.data.holdout import hold_out
from trainer.data.prompts import Prompter
from trainer.data.shared import refuse_shown, shared_facts
from trainer.data.tasks import Task, encode_tasks, tasks_sha256
from trainer.runtime import Runtime
from trainer.types import Problem


@dataclass
class TrainingData:
    stages: list[Stage]
    prompter: Prompter
    evaluator: Evaluator | None
    problems: dict[str, list[Problem]]  # These are all the problems that were read, by their section of the config.
    facts: dict[str, Any]  # These go into the run's record, where the hashes guard a resume.

    def stage_at(self, step: int) -> Stage:
        return next(stage for stage in self.stages if step <= stage.last_step)


def load_training_data(runtime: Runtime) -> TrainingData:
    config, facts = runtime.config, dict[str, Any]()
    stages, prompter = plan_stages(config, runtime.model.info, runtime.objects.data)
    try_verifiers(runtime, [stage.tasks[0].problem for stage in stages])
    problems = {"data": [task.problem for stage in stages for task in stage.tasks]}
    evaluator = build_evaluator(runtime, prompter) if config.eval.name or config.eval.path else None
    problems |= evaluator.problems if evaluator else {}

    tested = evaluator.tasks if evaluator else []
    refuse_shown(prompter.shots, [task.problem for task in tested], config.train.keep_shared)
    stages, shared = without_shared(stages, tested, config)
    if evaluator and config.train.holdout:
        facts["before_holdout"] = _hashes(stages, tested)
        stages, evaluator = _validate_instead(runtime, stages, prompter, evaluator)
    facts |= {
        "steps": stages[-1].last_step,
        **_hashes(stages, evaluator.tasks if evaluator else []),
        "problems": sum(len(stage.tasks) for stage in stages),
        "eval_problems_trained_on": 0,
        "prompts_too_long": sum(stage.too_long for stage in stages),
        **(shared_facts(shared, config.train.keep_shared and not config.train.holdout) if evaluator else {}),
    }
    return TrainingData(stages, prompter, evaluator, problems, facts)


def _validate_instead(
    runtime: Runtime, stages: list[Stage], prompter: Prompter, evaluator: Evaluator
) -> tuple[list[Stage], Evaluator]:
    """Take `train.holdout` problems out of the stages, and evaluate on those in place of the evaluation sets."""
    config, info = runtime.config, runtime.model.info
    stages, problems = hold_out(stages, config.train.holdout or 0, evaluator.tasks, bool(config.rollout.env))
    tasks = encode_tasks(problems, prompter, info, config.prompt.max_tokens, config.eval.max_new_tokens, "eval")
    has_verifier = {problem.verifier is not None for problem in problems}  # They are graded as training data is.
    if len(has_verifier) > 1:
        raise UserError("train.holdout needs a verifier in every stage or in none; set reward.verifier")
    rewarder = None if True in has_verifier else build_rewarder(runtime)
    validation = replace(evaluator.sets[0], label="validation", tasks=tasks, rewarder=rewarder)
    return stages, replace(evaluator, sets=[validation])


def _hashes(stages: list[Stage], tested: list[Task]) -> dict[str, str]:
    tasks = (task for stage in stages for task in stage.tasks)
    return {"data_sha256": tasks_sha256(tasks), "eval_sha256": tasks_sha256(tested)}
