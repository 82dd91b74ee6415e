"""Refuse a job whose nodes would not make one run, before any weights load.

Each node reads its own command line, model, data and code, and nothing later would notice that they differ. Each also
writes evaluations to the run's folder, and reads checkpoints from it.
"""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from evaluation.files.keys import flatten, matches_any
from evaluation.files.runs import describe_edits, edited
from rewards.errors import UserError
from trainer.config import input_paths
from trainer.model.files import deciding
from trainer.runs.folder import RunFolder
from trainer.runtime import Runtime

OWN_KEYS = ("hardware.*", "*.url", "train.deadline", "track.*", "wandb.*")  # Each node may set these for itself.
SECONDS = 10  # A network filesystem may take this long to show one node what another has made.


def check_nodes(runtime: Runtime, folder: RunFolder) -> None:
    """Every rank calls this, once rank 0 has claimed the folder. The first rank of each node speaks for that node."""
    ranks = runtime.ranks
    speaks = ranks.size > 1 and ranks.accelerator.is_local_main_process
    if sum(ranks.gather(speaks)) < 2:
        return
    own = (_facts(runtime, folder.record), folder.record["run"]["hashes"]) if speaks else None
    (facts, hashes), *others = ranks.gather(own)  # type: ignore[misc]
    for rank, other in enumerate(others, 1):
        if other is None:
            continue
        if names := [name for name in facts | other[0] if facts.get(name) != other[0].get(name)]:
            raise UserError(
                f"the nodes of ranks 0 and {rank} differ in {'; '.join(names)}. "
                "Give every node the same command, files and installation"
            )
        if (edits := edited(hashes, other[1])) and not runtime.config.train.accept_edits:
            raise UserError(
                f"the nodes of ranks 0 and {rank} differ in {describe_edits(edits)}. Give every node the same files, "
                "or set train.accept_edits=true if your code is meant to differ"
            )

    probe = Path(ranks.on_main(lambda: tempfile.mkdtemp(prefix=".nodes-", dir=folder.path)))
    reached = ranks.gather(not speaks or _can_write(probe / str(ranks.rank)))
    ranks.on_main(lambda: shutil.rmtree(probe, ignore_errors=True))
    if not all(reached):
        raise UserError(
            f"rank {reached.index(False)} cannot write to the {folder.path} of rank 0; put output_dir on a filesystem "
            "that all the nodes share, under the same path"
        )


def _facts(runtime: Runtime, record: dict[str, Any]) -> dict[str, Any]:
    """Name all that the nodes must agree on. A model or a data file may lie anywhere, so its content is compared."""
    run, keys = record["run"], flatten({**record, "run": None})
    models = {"model": runtime.model, **({"teacher": runtime.teacher.model} if runtime.teacher else {})}
    return {
        **{key: value for key, value in keys.items() if not matches_any(key, OWN_KEYS)},
        **dict.fromkeys(input_paths(runtime.config), "a path"),
        # The record has the weights that rank 0 found.
        **{
            f"the weights of {name}.name": [source.identity() for source in deciding(plan.info.sources)]
            for name, plan in models.items()
        },
        **{f"the content of {name}": run.get(f"{name}_sha256") for name in ("data", "eval")},
        "hardware.strategy": runtime.config.hardware.strategy,
        "hardware.precision": run["hardware"]["precision"],
        "hardware.optimizer": run.get("kernels", {}).get("optimizer"),
        "the sampler": run["sampler"],
        "the version of Tether": run["versions"]["tether-rl"],
    }


def _can_write(file: Path) -> bool:
    for _ in range(SECONDS):
        for parent in reversed(file.parents):  # To open a folder makes NFS forget that a name in it was missing.
            with suppress(OSError):
                os.scandir(parent).close()
        with suppress(OSError):
            file.touch()
            return True
        time.sleep(1)
    return False
