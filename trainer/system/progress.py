"""Progress bars, which appear only on a terminal."""

from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

T = TypeVar("T")


def progress_bar(items: Iterable[T], title: str, unit: str, shown: bool, **options: Any) -> Iterable[T]:
    return tqdm(items, title, unit=unit, disable=None if shown else True, **options)
