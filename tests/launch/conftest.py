import os
import sys

import pytest

from tests.entry.support import merge_files_once  # noqa: F401
from tests.launch.loopback import TOKEN, Hub


def forget_wandb():
    """wandb reads its settings once in a process."""
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub on loopback that the real client is logged in to, with an empty working folder."""
    from huggingface_hub import constants

    with Hub(tmp_path / "hub") as hub:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            monkeypatch.delenv(name)
        environment = {"HF_ENDPOINT": hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "home")}
        environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "NETRC": str(tmp_path / "netrc"), "NO_PROXY": "127.0.0.1"}
        environment |= {"WANDB_CONFIG_DIR": str(tmp_path), "WANDB_ERROR_REPORTING": "false"}
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "home/token"))
        monkeypatch.setattr(constants, "HF_STORED_TOKENS_PATH", str(tmp_path / "home/stored_tokens"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        (tmp_path / "work").mkdir()
        monkeypatch.chdir(tmp_path / "work")
        monkeypatch.setattr(sys, "path", list(sys.path))
        forget_wandb()
        yield hub
        forget_wandb()
    for name in [name for name, module in sys.modules.items() if str(tmp_path) in str(vars(module).get("__file__"))]:
        del sys.modules[name]
