"""When a run inside a user's program ends, put back whatever it had to change in the process."""

import gc
import logging
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from trainer.system.logs import PlainFormatter
from trainer.system.process import shorten_spinning

OURS = ("rewards", "evaluation", "trainer")
QUIETENED = ("bitsandbytes.backends", "vllm")  # A run sets the levels of these loggers.

_one_at_a_time = threading.RLock()  # Threads share all that is restored here, so their calls take turns.


@contextmanager
def isolated() -> Iterator[None]:
    """Restore the environment and logging afterwards. This imports no torch, so bad input is found at once."""
    with _one_at_a_time, _environment(), _logging():
        shorten_spinning()  # OpenMP reads this setting once, when torch is first imported.
        yield


@contextmanager
def _environment() -> Iterator[None]:
    """Libraries set variables as they start, and importing a reward function by name extends `sys.path`."""
    variables, path = dict(os.environ), list(sys.path)
    try:
        yield
    finally:
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
        sys.path[:] = path


@contextmanager
def _logging() -> Iterator[None]:
    """Show the run's progress, unless the program has set up logging of its own."""
    with ExitStack() as undo:
        for logger in map(logging.getLogger, (*OURS, *QUIETENED)):
            undo.callback(logger.setLevel, logger.level)
        if not logging.getLogger("trainer").hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(PlainFormatter())
            handler.addFilter(lambda record: record.name.partition(".")[0] in OURS or _is_unheard(record))
            logging.root.addHandler(handler)
            undo.callback(logging.root.removeHandler, handler)
            for logger in map(logging.getLogger, OURS):
                if logger.level == logging.NOTSET and os.environ.get("RANK", "0") == "0":
                    logger.setLevel(logging.INFO)
        yield


def _is_unheard(record: logging.LogRecord) -> bool:
    """Tell whether a record's library lacks a handler of its own, which would show the record a second time."""
    return not logging.getLogger(record.name.partition(".")[0]).handlers


@contextmanager
def isolated_libraries() -> Iterator[None]:
    """Restore the random generators, transformers' progress bars and torch's choice of SDPA, and free the memory."""
    import numpy as np
    import torch
    from transformers.utils import logging as transformers_logging

    with ExitStack() as undo:
        undo.callback(torch.cuda.empty_cache)
        undo.callback(gc.collect)  # Optimiser hooks form cycles, which would keep the weights in memory.
        if transformers_logging.is_progress_bar_enabled():
            undo.callback(transformers_logging.enable_progress_bar)
        undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        undo.enter_context(torch.random.fork_rng(devices=gpus))
        undo.enter_context(torch.enable_grad())
        yield
