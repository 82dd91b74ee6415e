"""CUDA graphs on a CPU. Capture runs no kernel, and replay runs no Python: only the same kernels on the same memory."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface


class Graph(TorchDispatchMode):
    captured = 0

    def __init__(self):
        super().__init__()
        self.calls = []
        Graph.captured += 1

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert func is not torch.ops.aten._local_scalar_dense.default, "a graph cannot read the device"
        if func._schema.is_mutable:
            self.calls.append(lambda: func(*args, **kwargs))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                old.copy_(new)

        # By their signatures, `to` and `reshape` are views even when they copy.
        is_view = func.is_view and torch._C._is_alias_of(tree_leaves(result)[0], args[0])
        if not is_view and "empty" not in func.__name__:
            self.calls.append(again)
        return result

    def replay(self):
        for call in self.calls:
            call()


@contextmanager
def capture(graph, **_):
    launcher = KernelInterface.__getitem__

    def record(kernel, grid):
        return lambda *args, **kwargs: graph.calls.append(lambda: launcher(kernel, grid)(*args, **kwargs))

    with patch.object(KernelInterface, "__getitem__", record), graph:
        yield


def install(monkeypatch):
    def stream():
        return SimpleNamespace(wait_stream=lambda _: None)

    parts = {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": object, "stream": nullcontext}
    for name, part in (parts | {"Stream": stream, "current_stream": stream}).items():
        monkeypatch.setattr(torch.cuda, name, part)
    monkeypatch.setattr(Graph, "captured", 0)
