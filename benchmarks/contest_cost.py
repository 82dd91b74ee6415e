"""The H100 time of the contests on MATH: `python -m benchmarks.contest_cost`. It is modelled, and needs no GPU."""

import argparse
from functools import cache

import numpy as np

from benchmarks.modelled import Backend, Gpu, ModelledSampler, default_requests
from benchmarks.verdicts import Plan, World, play
from trainer import load_config
from trainer.contest.design import describe_cost, plan_contest, projected_seconds
from trainer.learn.batching import DEFAULT_MINIBATCHES

TEST_PROBLEMS = 500
PRICE = 5  # dollars an hour


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contests", type=int, default=200, help="to simulate for each expected cost")
    contests, backend, gpu = parser.parse_args().contests, Backend("triton"), Gpu()
    requests, (training, _, change) = default_requests(), backend.update_seconds(gpu)
    tokens = [request.max_new_tokens for request in requests]

    @cache
    def sampling(rows: int) -> float:
        """The seconds of a rollout of so many completions, all at once."""
        sampler = ModelledSampler(backend.policy, rows, gpu)
        list(sampler.generate(requests[:rows], backend.sampling))
        return sampler.seconds

    for name in ("study_math", "quatro_vs_gspo"):
        config = load_config(f"experiment={name}")
        design, rows = plan_contest(config), config.rollout.prompts * config.rollout.group_size
        # All but the first update of a step need a change pass. It is counted for every arm.
        later = 1 - 1 / (design.arms[0].updates or DEFAULT_MINIBATCHES)
        update = (training + later * change) * sum(tokens[:rows]) / sum(tokens)
        step, sample = sampling(rows) + update, sampling(len(requests)) / len(requests)
        times = design.steps * step, TEST_PROBLEMS * config.eval.samples * sample, sample
        most = projected_seconds(config, *times) / 3600
        print(f"experiment={name}", *describe_cost(design, config), sep="\n  ")
        print(f"  Modelled: {step:.1f} s a step, {times[1]:.0f} s a test, and at most {most:.1f} hours of one H100")
        # Tuning counts in full. The margin is left out, since it can only stop a pair sooner.
        world = World(
            len(design.arms), design.looks.planned, TEST_PROBLEMS, falloff=0.3, holdout=config.contest.holdout
        )
        plan = Plan(challenger=True, budget=config.contest.budget, control=design.control)
        for lead in (0, 1.5, 2, 2.5, 4):
            found = list(play(world.ahead_by(lead * world.deviation), plan, contests))
            seeds, runs = np.mean([(one.seeds, one.runs) for one in found], 0)
            hours = projected_seconds(config, *times, seeds, runs) / 3600
            wins = np.mean([one.verdicts.get((0, 1)) == "win" for one in found])
            print(f"  A lead of {lead} deviations: found in {wins:.0%}, for {hours:.1f} hours or ${PRICE * hours:.0f}")


if __name__ == "__main__":
    main()
