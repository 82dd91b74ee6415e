"""Problems of a reasoning-gym task.

Some tasks depend on the order of a set or on the global random state, and ranks and a resumed run must all see the
same problems. So another process draws them, with both fixed.
"""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from rewards.errors import UserError
from rewards.tasks.gym import draw_entries


def draw_problems(
    task: str | None, args: dict[str, Any], key: str
) -> Generator[tuple[str, dict[str, Any]], None, None]:
    """Without end, what identifies a problem and its row."""
    if task is None:
        raise UserError(f"{key}.name=reasoning_gym needs a task; set {key}.task, for instance to chain_sum")
    if "size" in args:
        raise UserError(f"{key}.args.size is not passed on; set {key}.size")
    try:
        with closing(draw_entries(task, args)) as entries:
            for entry in entries:
                solution = None if entry["answer"] is None else f"<answer>{entry['answer']}</answer>"
                yield entry["question"], {**entry, "solution": solution, "task": task, "args": args}
    except UserError as error:
        raise UserError(f"{key}.task={task}, with {key}.args={args}: {error}") from None
