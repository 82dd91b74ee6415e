import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def test_data():
    folder = os.environ.get("TETHER_TEST_DATA")
    if not folder:
        pytest.skip("set TETHER_TEST_DATA to the folder of public test data")
    return Path(folder).resolve()
