import pytest

from tests.rounding.support import as_published


@pytest.fixture(scope="session")
def published(tiny, tmp_path_factory):
    """`published(kind)` is the folder of a tiny random model that is saved in bf16."""
    made = {}

    def folder(kind, **changes):
        if (key := (kind, *changes.items())) not in made:
            made[key] = as_published(tiny(kind, **changes), tmp_path_factory.mktemp(kind))
        return made[key]

    return folder
