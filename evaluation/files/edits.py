"""These names have moved. This file goes once their users import the new ones."""

from evaluation.files.runs import describe_edits  # noqa
from evaluation.files.runs import edited  # noqa
