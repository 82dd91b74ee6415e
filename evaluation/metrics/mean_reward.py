"""These names have moved. This file goes once their users import the new ones."""

from evaluation.metrics.results import summarise_rewards  # noqa
