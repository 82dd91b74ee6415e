"""Turn a gradient into new weights: undo the loss scale, clip, step the optimiser, and count NaNs."""

import logging
import math

import torch

from trainer.config import OptimConfig
from trainer.errors import Diverged
from trainer.learn.method_weights import MethodWeights
from trainer.model.policy import Policy, trainable
from trainer.optim import build_optimizers
from trainer.system.shards import whole

log = logging.getLogger(__name__)


class OptimStepper:
    def __init__(
        self, policy: Policy, config: OptimConfig, max_nonfinite: int, own: MethodWeights | None = None
    ) -> None:
        hardware = policy.hardware
        self.config, self.max_nonfinite, self.device = config, max_nonfinite, hardware.device
        self.parameters = [parameter for _, parameter in trainable(policy.model)]
        self.optimizers = build_optimizers(policy.model, config, hardware.optimizer)
        self.own = own or MethodWeights()
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=hardware.precision == "fp16")
        self.failures = 0  # This many updates in a row have not been finite.

    def step(self, loss: float, rate: float) -> tuple[float, bool]:
        """Apply the gradient in `.grad`, unless it is zero or not finite. Return its norm, and whether it was."""
        self.scaler.scale(torch.zeros((), device=self.device))  # This starts the scaler on a rank that had no work.
        for optimizer in (*self.optimizers, *self.own.optimizers):
            self.scaler.unscale_(optimizer)
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        total_norm = torch.nn.utils.get_total_norm(gradients)
        model_norm = whole(total_norm).item()
        norm = math.hypot(model_norm, self.own.clip(self.config.max_grad_norm)) if self.own.optimizers else model_norm
        finite = math.isfinite(loss) and math.isfinite(norm)
        stepped = finite and norm > 0
        if stepped:
            limit = self.config.max_grad_norm
            if limit and model_norm > limit:
                torch.nn.utils.clip_grads_with_norm_(self.parameters, limit, total_norm)
            self._step_optimizers(rate)
        if finite:
            self.failures = 0
        else:
            self._count_failure(loss, norm)
        self.scaler.update()
        return norm, stepped

    def _step_optimizers(self, rate: float) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            if not optimizer.state:  # Its new state would otherwise pin the large blocks of freed activations.
                torch.cuda.empty_cache()
            optimizer.step()
        self.own.step(rate)

    def _count_failure(self, loss: float, norm: float) -> None:
        if math.isfinite(loss) and self.scaler.get_scale() > 1:
            log.info("The fp16 gradient overflowed: update skipped, loss scale halved")
            return
        self.failures += 1
        log.warning("Update skipped: loss %g, gradient norm %g", loss, norm)
        if self.failures >= self.max_nonfinite:
            raise Diverged(
                f"{self.failures} updates in a row were not finite (train.max_nonfinite); the checkpoints are "
                "intact. Use a wider hardware.precision, or a lower optim.lr in a new output_dir"
            )
