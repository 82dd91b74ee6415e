"""The processes of one job, and all that passes between them. With one process every call is trivial."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import gather_object, get_cpu_distributed_information
from torch import nn

from rewards.errors import UserError
from trainer.config import HardwareConfig
from trainer.system.hardware import wants_gpu

if TYPE_CHECKING:
    from trainer.model.policy import Policy

T = TypeVar("T")
PATIENCE = timedelta(hours=1)  # a rank may wait this long for another to finish its share of an evaluation


class Ranks:
    def __init__(self, config: HardwareConfig) -> None:
        gpu = wants_gpu(config)
        self._config = config
        # One process does without Accelerate, whose state is global and would clash with a caller's own.
        self.device, self.rank, self.size = torch.device("cuda" if gpu else "cpu"), 0, 1
        if get_cpu_distributed_information().world_size > 1:  # it reads the variables of torchrun and of MPI
            self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
            if gpu:
                self.device = self.accelerator.device
        self.main = self.rank == 0
        self.sharded = config.strategy == "fsdp2" and self.size > 1

    @cached_property
    def accelerator(self) -> Accelerator:
        group = InitProcessGroupKwargs(timeout=PATIENCE)
        # Precision is the policy's business: Accelerate would fix one for the life of the process.
        accelerator = Accelerator(
            cpu=not wants_gpu(self._config),
            mixed_precision="no",
            gradient_accumulation_steps=1,
            kwargs_handlers=[group],
        )
        if accelerator.distributed_type.value not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            raise UserError(
                f"Accelerate is configured for {accelerator.distributed_type.value}; "
                "launch with plain --multi_gpu, and shard with hardware.strategy=fsdp2"
            )
        return accelerator

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order, on every rank."""
        return gather_object([value]) if self.size > 1 else [value]

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def on_main(self, action: Callable[[], T]) -> T:
        """Run on rank 0 alone. All ranks get its result, or its `UserError` or `OSError`."""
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

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's slice of `items`. Neighbours stay together, so that they can share a prompt."""
        start = len(items) * self.rank // self.size
        end = len(items) * (self.rank + 1) // self.size
        return items[start:end]

    def shard(self, policy: Policy) -> None:
        """Spread the weights over the ranks, and with them the gradients and the optimiser state."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

        mesh = init_device_mesh(self.device.type, (self.size,))
        # The embeddings and the head both stay in the root, so that tied ones stay tied.
        for module in [*policy.layers, policy]:
            unit: Any = fully_shard(module, mesh=mesh, reshard_after_forward=True)
            # Token weights already count the whole update, so the ranks' gradients add up.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            for method in ("packed", "paired", "change_since", "exact_logp"):  # each reads weights as `forward` does
                if hasattr(module, method):
                    register_fsdp_forward_method(module, method)

    def sum_gradients(self, parameters: Sequence[nn.Parameter]) -> None:
        """Data parallelism's one exchange an update. Passes need none, so ranks may run unequal numbers."""
        if self.size == 1 or self.sharded:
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
