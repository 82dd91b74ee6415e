"""These names have moved. This file goes once their users import the new ones."""

from evaluation.files.writing import Test  # noqa
from evaluation.files.writing import check_replaceable  # noqa
from evaluation.files.writing import is_ours  # noqa
from evaluation.files.writing import is_page  # noqa
from evaluation.files.writing import record_with  # noqa
from evaluation.files.writing import rows_with  # noqa
