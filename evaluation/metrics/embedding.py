"""These names have moved. This file goes once their users import the new ones."""

from evaluation.metrics.clusters import EMBEDDER  # noqa
from evaluation.metrics.clusters import Embedder  # noqa
