"""Compose a config for `trainer.load_config`, without disturbing a calling program that uses Hydra itself."""

import contextlib
import os
import pickle
import subprocess
import sys

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from rewards.errors import UserError
from trainer.cli.compose import compose_plan
from trainer.cli.files import HYDRA_LOCK
from trainer.config import Config


def compose_config(arguments: list[str]) -> Config:
    """Compose one job's config. Hydra's state is global, so if the caller has any, a child process composes."""
    with HYDRA_LOCK:
        stored = [name for name in ConfigStore.instance().list("") if not name.startswith(("hydra", "tether", "_"))]
        if not stored and not OmegaConf.has_resolver("now"):
            # The unread keys, and what the config lacks, depend on the objects that a later call brings.
            return compose_plan(["--run", *arguments], warn=False, awaits_objects=True).jobs[0].config
    command = [sys.executable, "-P", "-m", __name__, *arguments]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    reply = pickle.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    if isinstance(reply, UserError):
        raise reply
    return reply


if __name__ == "__main__":
    try:
        with contextlib.redirect_stdout(sys.stderr):
            reply = pickle.dumps(compose_config(sys.argv[1:]))
    except UserError as error:
        reply = pickle.dumps(error)
    sys.stdout.buffer.write(reply)
