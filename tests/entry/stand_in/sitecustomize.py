"""On PYTHONPATH, this puts a recorder in the place of `command=train`. `prompt.system` tells it how to behave."""

import dataclasses
import json
import logging
import os
import signal
import sys
import time
import types
from pathlib import Path


def run(config):
    from rewards.errors import UserError
    from rewards.user_code.loading import resolve

    folder, act = Path(config.output_dir), config.prompt.system
    if act == "refuse":
        raise UserError("row 3 has\nno gold")
    if act == "record":  # as a real run does once it has the folder
        (folder / "config.yaml").write_text(f"format_version: 1\nseed: {config.seed}")
    if act == "wait" and (folder / "results.json").exists():
        act = "go on"
    logging.getLogger("trainer.commands.train").info("our news")
    logging.getLogger("trainer.commands.train").warning("our worry")
    logging.getLogger("httpx").info("library chatter")
    heard = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda got, _: heard.append(got))
    record = {
        "config": dataclasses.asdict(config),
        "type": type(config).__name__,
        "pid": os.getpid(),
        "gpu": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "torch": "torch" in sys.modules,
        "modules": [resolve(name).__code__.co_filename for name in config.reward.functions],
        "trainer": sys.modules["trainer"].__file__,
        "data": config.data.path and Path(config.data.path).read_text(),
    }
    if os.environ.get("RANK", "0") != "0":
        print(config.output_dir)
        return
    (folder / "seen.json").write_text(json.dumps(record))
    if act == "crash":
        raise RuntimeError("out of memory")
    give_up = time.time() + 60
    while act == "wait" and not heard and time.time() < give_up:
        time.sleep(0.02)
    while act == "meet" and len(list(folder.parent.glob("*/seen.json"))) < 2:
        assert time.time() < give_up, "no other job ran beside this one"
        time.sleep(0.02)
    if heard:
        time.sleep(0.3)  # long enough to hear an echo
    results = {"finished": not heard and act != "stop", "heard": heard, "Pass@1": 50.0, "baseline": {"Pass@1": 12.5}}
    results["distance"] = abs(config.optim.lr - 0.3)
    if act != "interrupted":  # as a real run that a deadline's last call stops, it leaves no results
        (folder / "results.json").write_text(json.dumps(results))


sys.modules["trainer.commands.train"] = types.SimpleNamespace(run=run)
