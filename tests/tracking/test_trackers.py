"""TensorBoard, MLflow and trackio, each read back from its own local store with the real package."""

import shutil
import sys
import threading

import pytest
from accelerate import tracking
from accelerate.state import PartialState

from rewards.errors import UserError
from tests.parts import SMALL_EVAL, metrics, results, run
from trainer.config import Config
from trainer.config.commands import TrackConfig
from trainer.runs.trackers import TensorBoard, open_trackers

SECRET = "k3y-0f-th3-judg3-0123456789"


def from_tensorboard(folder, metric):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    events = EventAccumulator(str(folder / "tensorboard"), tensor_size_guidance={"scalars": 0}).Reload()
    points = [(one.step, make_ndarray(one.tensor_proto).item()) for one in events.Tensors(metric)]
    return points, str(events.Tensors("config/text_summary"))


def from_mlflow(folder, metric):
    client, run_id = sys.modules["mlflow"].MlflowClient(), (folder / ".mlflow-run").read_text()
    points = [(one.step, one.value) for one in client.get_metric_history(run_id, metric.replace("@", "_at_"))]
    return sorted(points), str(client.get_run(run_id).data.params)


def from_trackio(folder, metric):
    from trackio.sqlite_storage import SQLiteStorage

    name = (folder / ".trackio-run").read_text()
    points = [(row["step"], row[metric]) for row in SQLiteStorage.get_logs("tether", name) if metric in row]
    return sorted(points), str(SQLiteStorage.get_run_config("tether", name))


READERS = {"tensorboard": from_tensorboard, "mlflow": from_mlflow, "trackio": from_trackio}


@pytest.fixture
def local(tmp_path, tmp_path_factory, monkeypatch):
    for name in ("TRACKIO_SPACE_ID", "TRACKIO_SERVER_URL", "TRACKIO_WEBHOOK_URL", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("TRACKIO_DIR", str(tmp_path_factory.getbasetemp() / "trackio"))  # It is read once, on import.
    monkeypatch.setenv("JUDGE_API_KEY", SECRET)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name == "tensorboard" else pytest.mark.slow) for name in READERS]
)
def test_secrets_stay_out_and_folders_of_one_name_get_runs_of_their_own(local, tmp_path, caplog, name):
    pytest.importorskip(name)
    record, state = {"url": "https://me:pass-word@judge.invalid", "header": SECRET}, dict(PartialState._shared_state)
    for value in (1, 2):
        (folder := tmp_path / f"sweep-{value}/job").mkdir(parents=True)
        _, tracker = open_trackers(Config(track=TrackConfig([name])), record, folder)
        tracker.resume(0, [])
        tracker.log({"step": 1, "time/step": value, "kl": None, "batch_sha256": "ab"})
        tracker.close()
    for value in (1, 2):
        points, settings = READERS[name](tmp_path / f"sweep-{value}/job", "time/step")
        assert points == [(1, value)] and "judge.invalid" in settings
        assert SECRET not in settings and "pass-word" not in settings
    assert "failed" not in caplog.text and PartialState._shared_state == state


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_a_resume_and_a_fork_have_whole_curves(local, tiny, tmp_path, caplog, name):
    pytest.importorskip(name)
    keys, on = [*SMALL_EVAL, "train.steps=6", "checkpoint.every=2", "eval.every=3"], f"track.to=[{name}]"
    folder = run(tiny(), tmp_path / "run", *keys, "train.stop_after=1")  # The tracker joins after this step.
    run(tiny(), folder, *keys, on, "train.stop_after=5", "checkpoint.keep=9")
    for step in (3, 4, 5):  # The tracker is now ahead of the checkpoints, as after a kill.
        shutil.rmtree(folder / f"checkpoints/step-{step}")
    run(tiny(), folder, *keys, on, "checkpoint.keep=9")
    fork = run(tiny(), tmp_path / "fork", *keys, on, f"train.fork={folder}/checkpoints/step-2", "optim.lr=0.1")
    for one in (folder, fork):
        steps, values = zip(*READERS[name](one, "reward")[0], strict=True)
        assert steps == (1, 2, 3, 4, 5, 6) and values == pytest.approx([row["reward"] for row in metrics(one)])
    assert READERS[name](fork, "eval/Pass@1")[0][-1] == pytest.approx((6, results(fork)["Pass@1"]))
    assert [step for step, _ in READERS[name](fork, "eval/Pass@1")[0]] == [0, 3, 6]
    # Only TensorBoard can forget the closing evaluation of step 5, which the run has discarded.
    expected = [0, 1, 3, 6] if name == "tensorboard" else [0, 1, 3, 5, 6]
    assert [step for step, _ in READERS[name](folder, "eval/Pass@1")[0]] == expected and "failed" not in caplog.text


def test_a_stuck_and_failing_tracker_holds_nothing_up(local, tmp_path, monkeypatch, caplog):
    pytest.importorskip("tensorboard")
    release, ended = threading.Event(), threading.Event()

    def stuck(*_, **__):
        release.wait(60)
        ended.set()
        raise ConnectionError(f"no route with {SECRET}")

    monkeypatch.setattr(tracking.TensorBoardTracker, "start", stuck)
    tracker = TensorBoard(Config(), {}, tmp_path)
    tracker.resume(0, [])
    tracker.log({"step": 1, "time/step": 1})
    assert not ended.is_set()
    release.set()
    tracker.close()
    assert caplog.text.count("tensorboard failed (no route") == 1 and SECRET not in caplog.text


def test_a_missing_package_is_named_before_the_weights_load(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    monkeypatch.setattr("trainer.model.build.load_model", None)
    with pytest.raises(UserError, match="pip install mlflow"):
        run(tiny(), tmp_path, "track.to=[mlflow]")
