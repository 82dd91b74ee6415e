"""These names have moved. This file goes once their users import the new ones."""

from evaluation.pages.samples import transcript_text  # noqa
