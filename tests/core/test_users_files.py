"""The trainer replaces no file that it did not write."""

import pytest

from rewards.errors import UserError
from tests.model.test_export import train_and_export
from tests.tiny import KINDS, make_model
from trainer.commands import preflight
from trainer.config import AdapterConfig, Config
from trainer.runs.folder import RunFolder

RUN = {"steps": 2, "sampler": "builtin", "weights": ["w"], "kernels": {"optimizer": "torch"}}


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("format_version: 1\n")
    return path


@pytest.mark.parametrize(
    ("name", "begun"),
    [("config.yaml", False), (".lock", False), (".export/a", False), ("report.html", True), ("model/a", True)],
)
def test_a_run_refuses_a_folder_with_a_users_file(tmp_path, name, begun):
    folder = RunFolder(Config(output_dir=str(tmp_path)), RUN)
    if begun:
        folder.rewind(0)
    mine = put(tmp_path / name)
    with pytest.raises(UserError, match=name.partition("/")[0]):
        folder.claim()
    folder.release()
    assert mine.read_text() == "format_version: 1\n"


@pytest.mark.parametrize("name", ["preflight.json", "preflight/batch.json", "preflight/batch.npz"])
def test_a_preflight_refuses_before_it_loads_a_model(tmp_path, name):
    put(tmp_path / name)
    with pytest.raises(UserError, match=f"{name}, which Tether did not write"):
        preflight.run(Config(output_dir=str(tmp_path)))


def test_a_second_export_keeps_what_was_added_to_the_first(tmp_path):
    base, run = make_model(tmp_path / "base", next(iter(KINDS))), tmp_path / "run"
    train_and_export(base, AdapterConfig(), run)
    put(run / "model/model.gguf")
    train_and_export(base, AdapterConfig(), run)
    assert [path.name for path in run.glob("kept-from-model-*/*")] == ["model.gguf"]
