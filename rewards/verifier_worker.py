"""The process that runs a verifier. Each line in holds a pickle, first of the verifier and then of each job.

Each line out is JSON: the answer and the verdict, an error as text, or null if memory ran out. A job that holds
only the names of columns asks for the verifier's hashes.
"""

import base64
import json
import os
import pickle
import resource
import signal
import sys
from typing import Any

import psutil

from rewards.errors import UserError
from rewards.user_code.blame import describe
from rewards.user_code.loading import resolve
from rewards.user_code.reach import Reach
from rewards.user_code.secrets import safe_message
from rewards.verifiers import Verifier, verify
from rewards.worker import MEMORY_BYTES, follow_parent


def serve(timeout: float) -> None:
    follow_parent()
    # The verifier may print, read its input or start programs that do, and none of that may touch the pipes.
    jobs, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    try:
        verifier = _load(*_unpacked(jobs.readline()))
    except BaseException as error:
        return print(json.dumps(_message(error)), file=replies, flush=True)
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if sys.platform == "linux" and soft == resource.RLIM_INFINITY:  # above whatever its imports took
        resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + MEMORY_BYTES, hard))
    print("ready", file=replies, flush=True)
    for line in jobs:
        reply: Any = None
        try:
            job = _unpacked(line)
            signal.setitimer(signal.ITIMER_PROF, timeout)
            reply = verify(verifier, *job) if job[1:] else Reach(verifier).summary(*job)
        except MemoryError:
            pass
        except BaseException as error:
            reply = _message(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), file=replies, flush=True)


def _load(search_path: list[str], name: str, pickled: bytes | None) -> Verifier:
    sys.path[:] = search_path
    verifier = pickle.loads(pickled) if pickled else resolve(name, "reward.verifier")
    if callable(prepare := getattr(verifier, "prepare", None)):  # slow imports, which must stay off the clock
        prepare()
    return verifier


def _unpacked(line: bytes) -> Any:
    return pickle.loads(base64.b64decode(line))


def _message(error: BaseException) -> str:
    return safe_message(error) if isinstance(error, UserError) else describe(error)
