"""A loop of the user's own, written with the released `Run`, `Collector`, `Evaluator` and `learn`."""

from functools import partial

import pytest

from rewards import RewardMix
from tests.parts import SMALL_EVAL, assert_same_run, configure, results, run


@pytest.mark.slow
def test_it_gives_todays_run(tiny, tmp_path):
    from trainer.curriculum import plan_phases
    from trainer.evaluator import Evaluator
    from trainer.rollout import Collector
    from trainer.run import open_run

    from trainer.commands.train import learn
    from trainer.setup import Setup, build_method

    keys = [*SMALL_EVAL, "eval.every=1", "checkpoint.every=5"]
    config = configure(tiny(), tmp_path / "own", *keys)
    setup, method = Setup(config), build_method(config)
    (phase,), prompter = plan_phases(config, setup.info)
    with open_run(setup, 2, shared_problems=0, eval_problems_trained_on=0) as own, setup.grader() as grader:
        learner, sampler = setup.load_learner(method, 1.0)
        groups = setup.group_sampler(sampler, grader, prompter)
        collector = Collector(config, setup.ranks, method, RewardMix(config.reward.functions), groups)
        evaluate = partial(Evaluator(setup, prompter), groups=groups, interrupted=own.stopper.interrupted)
        own.begin(learner)
        for step in own.remaining_steps(evaluate):
            rollout = collector.collect(phase, step, own.progress.position)
            own.progress.position += rollout.drawn
            own.log({"step": step, "stage": 1, **rollout.figures, **learn(learner, rollout, [phase], phase, step)})
        returned = own.finish(evaluate)

    expected = run(tiny(), tmp_path / "ours", *keys)
    assert returned == results(expected)
    assert_same_run(own.path, expected)
    for folder in (own.path, expected):
        assert sorted(path.name for path in folder.glob("*/step-*")) == ["step-0", *["step-1"] * 2, *["step-2"] * 2]
