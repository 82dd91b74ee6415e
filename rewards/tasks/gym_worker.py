"""The process that draws a reasoning-gym task's entries. It writes a pickle of each, or of an error as text."""

import os
import pickle
import random
from itertools import count
from typing import Any

import numpy as np

from rewards.errors import UserError
from rewards.tasks.gym import create_dataset
from rewards.tasks.gym_checks import UNCHECKABLE, with_evaluated_reference
from rewards.user_code.blame import describe
from rewards.worker import follow_parent

CHUNK = 500  # entries of one dataset; a few tasks draw them all when it is made


def serve(task: str, args: dict[str, Any]) -> None:
    follow_parent()
    out = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some tasks print
    try:
        for name in [task, *(part.get("name") for part in args.get("datasets") or ())]:
            if name in UNCHECKABLE:
                raise UserError(f"{name} cannot be graded, since {UNCHECKABLE[name]}; choose another task")
        first = args.get("seed") or 0
        for seed in count(first, CHUNK):  # the library draws entry i from the seed + i
            random.seed(seed)
            np.random.seed(seed % 2**32)
            dataset = create_dataset(task, {**args, "seed": seed}, CHUNK)
            for index in range(CHUNK):
                if entry := with_evaluated_reference(dataset[index]):
                    pickle.dump({name: entry[name] for name in ("question", "answer", "metadata")}, out)
    except Exception as error:
        pickle.dump(str(error) if isinstance(error, UserError) else describe(error), out)
