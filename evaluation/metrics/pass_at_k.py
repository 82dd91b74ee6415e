"""These names have moved. This file goes once their users import the new ones."""

from evaluation.metrics.names import reported_ks  # noqa
from evaluation.metrics.at_k import pass_at_k  # noqa
from evaluation.stats.paired import bootstrap_interval  # noqa
