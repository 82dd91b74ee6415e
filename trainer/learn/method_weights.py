"""The trainable parameters that a method owns, such as PPO's value head. Every rank holds all of them."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from rewards.errors import UserError
from rewards.user_code.blame import blame
from trainer.config import Config
from trainer.methods.protocol import has_hook
from trainer.model.policy import Policy


@dataclass
class MethodWeights:
    parameters: nn.ParameterList = field(default_factory=nn.ParameterList)
    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)  # There is one, or none without parameters.
    relative_rate: float = 1.0  # The parameters follow the model's schedule, at this multiple of its rate.

    def clip(self, limit: float | None) -> float:
        """Clip the gradient apart from the model's, whose size it must not decide, and return its norm."""
        return nn.utils.clip_grad_norm_(self.parameters, limit or torch.inf).item()

    def step(self, rate: float) -> None:
        for optimizer in self.optimizers:
            optimizer.param_groups[0]["lr"] = rate * self.relative_rate
            optimizer.step()


def method_weights(method: Any, policy: Policy, config: Config) -> MethodWeights:
    """Let the method make its parameters, move them to the policy's device, and give them AdamW."""
    with blame(f"method {type(method).__name__}: start() or parameters() failed"), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(config.seed)
        if has_hook(method, "start"):
            method.start(policy.base.get_output_embeddings().weight.shape[1])
        if isinstance(method, nn.Module):  # This also moves its buffers.
            method.to(policy.hardware.device)
        parameters = list(method.parameters()) if has_hook(method, "parameters") else []
    if not all(isinstance(parameter, nn.Parameter) and parameter.dtype == torch.float32 for parameter in parameters):
        raise UserError("the method's parameters() must return torch.nn.Parameter objects in fp32")
    for parameter in parameters:
        parameter.data = parameter.data.to(policy.hardware.device)
    if not (parameters := [parameter for parameter in parameters if parameter.requires_grad]):
        return MethodWeights()
    optim, own_rate = config.optim, getattr(method, "learning_rate", None)
    optimizer = torch.optim.AdamW(parameters, optim.lr, (optim.betas[0], optim.betas[1]), optim.eps, 0.0, fused=True)
    return MethodWeights(nn.ParameterList(parameters), [optimizer], own_rate / optim.lr if own_rate and optim.lr else 1)
