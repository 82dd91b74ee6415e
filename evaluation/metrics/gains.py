"""Split a gain in Pass@1 into format and reasoning."""

from collections import defaultdict

import numpy as np

from evaluation.files.runs import Evaluation, read_lines


def counts(evaluation: Evaluation) -> np.ndarray:
    """[3, problems], in the order of `scores`: the samples, the well-formed ones, and the correct among those.

    A sample is well formed if it has an answer and was not cut off.
    """
    by_id: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(3))
    for row in read_lines(evaluation.samples_file):
        formed = row["answer"] is not None and not row.get("truncated")
        by_id[row["problem_id"]] += (1, formed, formed and bool(row["correct"]))
    return np.array([by_id[evaluation.items[key]["problem_id"]] for key in sorted(evaluation.items)]).T


def reasoning_gain(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For each problem, in points: the share that was well formed before, times the rise in such samples' accuracy.

    The rest of a gain is format. Samples are not followed one by one, since those that happened to be malformed would
    then gain by chance alone.
    """
    (samples, formed, correct), (_, formed_after, correct_after) = before, after
    rise = correct_after / np.maximum(formed_after, 1) - correct / np.maximum(formed, 1)
    return 100 * formed / samples * np.where(formed_after > 0, rise, 0.0)
