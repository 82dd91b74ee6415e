"""Problems of a reasoning-gym task.

Some tasks depend on the order of a set or on the global random state, and ranks and a resumed run must all see the
same problems. So another process draws them, with both fixed.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Generator
from typing import Any

from rewards.errors import UserError

WORKER = """
import pickle, sys
sys.path[:], task, args = pickle.load(sys.stdin.buffer)
from rewards.tasks.gym_worker import serve
serve(task, args)
"""


def draw_problems(
    task: str | None, args: dict[str, Any], key: str
) -> Generator[tuple[str, dict[str, Any]], None, None]:
    """Without end, what identifies a problem and its row."""
    if task is None:
        raise UserError(f"{key}.name=reasoning_gym needs a task; set {key}.task, for instance to chain_sum")
    if "size" in args:
        raise UserError(f"{key}.args.size is not passed on; set {key}.size")
    command, fixed = [sys.executable, "-P", "-c", WORKER], os.environ | {"PYTHONHASHSEED": "0"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=fixed) as process:
        assert process.stdin and process.stdout
        try:
            process.stdin.write(pickle.dumps(([os.path.abspath(folder) for folder in sys.path], task, args)))
            process.stdin.flush()
            while not isinstance(entry := pickle.load(process.stdout), str):
                solution = None if entry["answer"] is None else f"<answer>{entry['answer']}</answer>"
                yield entry["question"], {**entry, "solution": solution, "task": task, "args": args}
        except EOFError:
            entry = f"its generator ended with the status {process.wait()}"
        finally:
            process.kill()
    raise UserError(f"{key}.task={task}, with {key}.args={args}: {entry}")
