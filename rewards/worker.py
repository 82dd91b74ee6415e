"""The process that runs SymPy: a JSON pair of expressions in on each line, and `true` or `false` out.

It is run as a script, so it does not import the caller's `__main__`. A second argument names another module to serve.
"""

import ctypes
import json
import logging
import os
import re
import resource
import signal
import sys
import warnings
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

MEMORY_BYTES = 2 << 30
PR_SET_PDEATHSIG = 1


def equivalent(answer: str, gold: str) -> bool | float | None:
    """Whether the two mean the same. Without a gold, the reply is the answer's sketch, by which Maj@k sorts answers."""
    from rewards.maths.algebra import same_answer
    from rewards.maths.sketch import sketch

    try:
        return same_answer(answer, gold) if gold else sketch(answer)
    except Exception:  # the parser raises plain Exception on whatever is not maths
        return False


def _import_own_package() -> None:
    """Import the `rewards` that holds this file, without putting its neighbours on the path."""
    spec = spec_from_file_location("rewards", Path(__file__).with_name("__init__.py"))
    assert spec and spec.loader
    sys.modules["rewards"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["rewards"])


def _number_only(text: str, *_: Any, **__: Any) -> Any:
    """Stands in for SymPy's `parse_expr`, which is `eval`, and which every string given to SymPy ends up in."""
    from sympy import Float, Integer

    if re.fullmatch(r"-?\d+", text):
        return Integer(int(text))
    if re.fullmatch(r"-?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", text):
        return Float(text)
    raise SyntaxError(f"not a number: {text!r}")


def follow_parent() -> None:
    """End with the parent or at a time-out, and not at Ctrl-C."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    if sys.platform == "linux":  # elsewhere an orphan ends when its input does, or at its time-out
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def serve(timeout: float) -> None:
    follow_parent()
    if sys.platform == "linux":
        soft, hard = resource.getrlimit(resource.RLIMIT_AS)
        if soft == resource.RLIM_INFINITY:
            os.environ["OPENBLAS_NUM_THREADS"] = "1"  # each thread would reserve address space
            resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, hard))
    logging.disable()
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr

    import sympy.parsing.sympy_parser
    import sympy.physics.units  # `simplify` imports this on first use, and it needs the real parser to load

    sympy.parsing.sympy_parser.parse_expr = _number_only
    if not equivalent("(x+1)^2", "x^2+2(x)+1"):  # also keeps the slow first call off the clock
        sys.exit("math-verify cannot parse LaTeX")
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        # The signal's default action ends the process, even inside one huge multiplication. The clock is CPU time,
        # so that a busy machine gives the same verdicts as an idle one.
        signal.setitimer(signal.ITIMER_PROF, timeout)
        verdict = equivalent(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    _import_own_package()
    (import_module(sys.argv[2]).serve if sys.argv[2:] else serve)(float(sys.argv[1]))
