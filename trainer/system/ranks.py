"""The processes of one job, called ranks, and what they exchange. With one process, every call is trivial."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object, get_cpu_distributed_information
from torch import nn

from rewards.errors import UserError
from trainer.config import HardwareConfig
from trainer.system.hardware import wants_gpu

T = TypeVar("T")
PATIENCE = timedelta(hours=1)  # A rank may wait this long for another to finish its share of an evaluation.


class Ranks:
    def __init__(self, config: HardwareConfig) -> None:
        self._gpu = gpu = wants_gpu(config)
        # One process does without Accelerate, whose state is global and would clash with a caller's own.
        self.device, self.rank, self.size = torch.device("cuda" if gpu else "cpu"), 0, 1
        if get_cpu_distributed_information().world_size > 1:  # It reads the variables of torchrun and of MPI.
            self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
            if gpu:
                self.device = self.accelerator.device
        self.main = self.rank == 0
        self.sharded = config.strategy == "fsdp2" and self.size > 1

    @cached_property
    def accelerator(self) -> Accelerator:
        group = InitProcessGroupKwargs(timeout=PATIENCE)
        # The policy sets its own precision, since Accelerate would fix one for the life of the process.
        accelerator = Accelerator(
            cpu=not self._gpu, mixed_precision="no", gradient_accumulation_steps=1, kwargs_handlers=[group]
        )
        if accelerator.distributed_type.value not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise UserError(
                f"Accelerate is configured for {accelerator.distributed_type.value}; "
                "launch with plain --multi_gpu, and shard with hardware.strategy=fsdp2"
            )
        return accelerator

    def gather(self, value: T) -> list[T]:
        """Give every rank the values of all the ranks, in rank order."""
        return gather_object([value]) if self.size > 1 else [value]

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def first(self, fault: str | None) -> str | None:
        """Give every rank the fault of the first rank that has one."""
        return next(filter(None, self.gather(fault)), None)

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its result, or raises its `UserError` or `OSError`."""
        outcome: Any = None
        if self.main:
            try:
                outcome = action()
            except (UserError, OSError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError | OSError):
            raise outcome
        return outcome

    def on_every_rank(self, action: Callable[[], T]) -> list[T]:
        """Return every rank's result of `action`. If it raises a `UserError` on one rank, it does so on all."""
        try:
            outcome: Any = action()
        except UserError as error:
            outcome = error
        outcomes = self.gather(outcome)
        if faults := [one for one in outcomes if isinstance(one, UserError)]:
            raise faults[0]
        return outcomes

    def share(self, items: Sequence[T], sizes: Sequence[int] | None = None) -> Sequence[T]:
        """Return this rank's slice of `items`. Neighbours stay together, so that they can share a prompt.

        The slices have equally many items. With `sizes`, the largest slice is instead as small as it can be.
        """
        if sizes is None:
            return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]
        before = [0, *accumulate(sizes)]

        def cuts(most: int) -> list[int]:
            """Give each rank in turn as many items as fit into `most`."""
            found = [0]
            for _ in range(self.size):
                found.append(bisect_right(before, before[found[-1]] + most) - 1)
            return found

        best = cuts(bisect_left(range(before[-1] + 1), len(items), key=lambda most: cuts(most)[-1]))
        return items[best[self.rank] : best[self.rank + 1]]

    def shard(self, policy: Any) -> None:
        """Spread a `Policy`'s weights over the ranks, and with them the gradients and the optimiser's state."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        mesh = init_device_mesh(self.device.type, (self.size,))
        # The embeddings and the head both stay in the root, so that tied ones stay tied.
        for module in [*policy.layers, policy]:
            unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)
            # Each token's weight already accounts for the whole update, so gradients are summed and not averaged.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            for method in ("packed", "paired", "change_since", "exact_logp"):  # These read weights, as `forward` does.
                if hasattr(module, method):
                    register_fsdp_forward_method(module, method)

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Sum the ranks' gradients once an update, so that ranks may run unequal numbers of micro-batches."""
        if self.size == 1:
            return
        has_gradient = self.gather([parameter.grad is not None for parameter in parameters])
        pending = []
        for parameter, *on_each_rank in zip(parameters, *has_gradient, strict=True):
            if any(on_each_rank):
                if parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
                pending.append(dist.all_reduce(parameter.grad, async_op=True))
        for work in pending:
            work.wait()

    def close(self) -> None:
        if self.size > 1:
            self.accelerator.wait_for_everyone()
            dist.destroy_process_group()
