"""Read the config.yaml of a run folder, for a resume or to learn where a model came from."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from evaluation.files import runs
from rewards.errors import UserError

MODEL_FOLDERS = ("model", "adapter", "checkpoints", "eval")  # A run keeps models in these of its folders.
# These keys decide what text a model sees, and how its reply is read.
FORMAT_KEYS = ("prompt.style", "prompt.system", "prompt.thinking", "prompt.shots", "reward.answer", "rollout.stop")
EPISODE_KEYS = ("rollout.tools", "rollout.env", "rollout.env_args")  # These say what code a model talked to.


def read_record(folder: Path) -> dict[str, Any] | None:
    """Read the folder's config.yaml, brought up to date. Return None if it is missing or is another program's."""
    return runs.read_record(folder / "config.yaml", may_be_foreign=True) or None


def find_run(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """Find the folder and the record of the run that wrote the model or checkpoint in `folder`."""
    places = [path.parent for path in (folder, *folder.parents[:2]) if path.name in MODEL_FOLDERS]
    for place in (*places, folder / "tether"):  # A pushed model carries its record in tether/.
        with suppress(UserError, OSError, ValueError, TypeError):  # The config.yaml may be another program's.
            if "run" in (record := read_record(place) or {}) and record.get("command") in ("train", "sft", "diagnose"):
                return place, record
    return None


def trained_format(record: dict[str, Any]) -> dict[str, Any]:
    """Return the keys and values that make an evaluation prompt a model as the run with this record did."""
    names = [key.split(".") for key in (*FORMAT_KEYS, *EPISODE_KEYS)]
    keys = {f"{section}.{name}": record[section][name] for section, name in names if name in record[section]}
    if record["prompt"]["shots"]:  # The worked examples come from the training data.
        stage: dict[str, Any] = next(iter(record["curriculum"]["stages"]), {"data": {}, "filter": {}})
        data = dict(record["data"])
        if "name" in stage["data"]:  # The stage names another set.
            data |= {"path": None, "subset": None}
        data |= stage["data"]
        data["filter"] = data["filter"] | stage["filter"]
        keys |= {f"data.{name}": value for name, value in data.items()}
    return keys
