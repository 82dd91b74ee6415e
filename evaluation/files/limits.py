"""These names have moved. This file goes once their users import the new ones."""

from evaluation.files.cells import MAX_COMPLETION_CHARS  # noqa
from evaluation.files.cells import MAX_PROBLEM_CHARS  # noqa
from evaluation.files.cells import check_length  # noqa
from rewards.maths.extract import MAX_ANSWER_CHARS  # noqa
