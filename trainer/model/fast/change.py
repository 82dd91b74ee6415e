"""Compute how far each token's log-probability has moved since earlier weights, without subtracting two of them.

Two forward passes in half precision round differently as soon as any weight moves. Summed over a completion, that noise
is many times the true log ratio. So this *change pass* runs the earlier weights, and carries each activation's change
beside its value.

The training forward pass cannot supply the values. Published weights are often exact bf16 numbers, so a small step
rounds away in that forward pass, and what it gives as the present values would really be the earlier ones.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.kernels.packing import Layout
from trainer.kernels.protocol import Kernels, Rotation
from trainer.kernels.torch.pairs import Pair
from trainer.model.adapters import base_of, lora_factors, lora_of
from trainer.model.fast.four_bit import expanded
from trainer.model.fast.head import combine, vocabulary_slices
from trainer.system.shards import whole

Earlier = dict[Tensor, Tensor]  # This maps each trainable weight to its earlier value.


class Snapshot:
    """A copy of the trainable weights. It goes by module and name, since FSDP2 swaps a module's tensors as it runs."""

    def __init__(self, model: nn.Module, compact: bool = False) -> None:
        """`compact` stores a weight in bf16 where that loses nothing, as is true of most published models."""
        trainable: list[Tensor] = [weight for weight in model.parameters() if weight.requires_grad]
        copies = {weight: _copy(weight.detach(), compact) for weight in trainable}
        self._weights = {place: copies[weight] for place, weight in _places(model) if weight in copies}

    def of(self, module: nn.Module) -> dict[Tensor, Tensor]:
        """Map each trainable weight of `module` to its earlier value. Sharded ranks must all make this call."""
        return {weight: whole(self._weights[place]) for place, weight in _places(module) if place in self._weights}


def _places(root: nn.Module) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
    for module in root.modules():
        for name, weight in module.named_parameters(recurse=False):
            yield (module, name), weight


def _copy(weight: Tensor, compact: bool) -> Tensor:
    if compact and whole((weight.to(torch.bfloat16) - weight).abs().max()) == 0:
        return weight.to(torch.bfloat16, copy=True)
    return weight.clone()


class ChangeForward:
    def __init__(self, model: Any, decoder: Kernels) -> None:
        self.model, self.decoder = model, decoder
        for module in model.model.layers:
            # FSDP2 gathers a layer's weights only around the layer's own methods, so this becomes one of them.
            module.paired = partial(self._layer, module)

    @torch.no_grad()
    def __call__(self, layout: Layout, tokens: Tensor, temperature: float, snapshot: Snapshot) -> Tensor:
        """Return log p of `tokens` [T, 1] under the present weights, minus log p under the snapshot's."""
        body, head = self.model.model, self.model.lm_head
        table = body.embed_tokens.weight
        then = snapshot.of(body.embed_tokens).get(table, table)[layout.ids].float()
        x, pending = Pair(then, table[layout.ids] - then), None  # `x` is the residual stream, updated in place.
        rotation = self.decoder.rotation(layout.positions)
        for module in body.layers:
            pending = module.paired(x, pending, rotation, layout, snapshot)
        hidden = self._add_norm(body.norm, snapshot.of(body.norm), x, pending)
        hidden = Pair(*(part.index_select(0, layout.scored) for part in hidden))
        return self._head(hidden, head.weight, snapshot.of(head).get(head.weight), tokens, temperature)

    def _layer(
        self, module: Any, x: Pair, pending: Pair | None, rotation: Rotation, layout: Layout, snapshot: Snapshot
    ) -> Pair:
        """Do for pairs what `Kernels.run_layer` does for values."""
        decoder, attention, mlp, earlier = self.decoder, module.self_attn, module.mlp, snapshot.of(module)
        project, sizes = partial(self._project, earlier), [decoder.heads, decoder.kv_heads, decoder.kv_heads]

        hidden = self._add_norm(module.input_layernorm, earlier, x, pending)
        qkv = project(hidden, attention.q_proj, attention.k_proj, attention.v_proj)
        q, k, v = map(Pair, *(part.unflatten(1, (-1, decoder.head_size)).split(sizes, dim=1) for part in qkv))
        if hasattr(attention, "q_norm"):
            q, k = self._norm_heads(attention.q_norm, earlier, q), self._norm_heads(attention.k_norm, earlier, k)
        attended = decoder.pairs.attend(layout, decoder.pairs.rotate(q, rotation), decoder.pairs.rotate(k, rotation), v)
        output = project(Pair(*(part.flatten(1) for part in attended)), attention.o_proj)

        hidden = self._add_norm(module.post_attention_layernorm, earlier, x, output)
        return project(decoder.pairs.gate(project(hidden, mlp.gate_proj, mlp.up_proj)), mlp.down_proj)

    def _add_norm(self, norm: Any, earlier: Earlier, x: Pair, pending: Pair | None) -> Pair:
        gain = norm.weight
        return self.decoder.pairs.add_norm(x, pending, gain.float(), earlier.get(gain, gain).float())

    def _norm_heads(self, norm: Any, earlier: Earlier, x: Pair) -> Pair:
        rows = Pair(*(part.float().flatten(0, 1).contiguous() for part in x))
        return Pair(*(part.view(x.value.shape) for part in self._add_norm(norm, earlier, rows, None)))

    def _project(self, earlier: Earlier, x: Pair, *modules: Any) -> Pair:
        linear, bases = self.decoder.pairs.linear, [base_of(module) for module in modules]
        weights = [expanded(base.weight) for base in bases]
        y = linear(x, weights, [earlier[weight] for weight in weights] if weights[0] in earlier else None)
        if bases[0].bias is not None:
            then = torch.cat([earlier.get(base.bias, base.bias) for base in bases])
            y.value.add_(then.to(y.value.dtype))
            y.change.add_((torch.cat([base.bias for base in bases]) - then).to(y.change.dtype))
        if any(map(lora_of, modules)):
            (downs, up), (earlier_downs, earlier_up) = lora_factors(modules), lora_factors(modules, earlier.__getitem__)
            for total, part in zip(y, linear(linear(x, downs, earlier_downs), [up], [earlier_up]), strict=True):
                total.add_(part)
        return y

    def _head(self, hidden: Pair, weight: Tensor, earlier: Tensor | None, tokens: Tensor, temperature: float) -> Tensor:
        """Return the change of each token's logit, minus the change of its row's log-sum-exp."""
        picked, then, now = tokens.new_zeros(tokens.shape, dtype=torch.float32), [], []
        for part in vocabulary_slices(hidden.value, weight):
            logits = self.decoder.pairs.linear(hidden, [weight[part]], None if earlier is None else [earlier[part]])
            columns = tokens.clamp(part.start, part.stop - 1)
            picked = torch.where(columns == tokens, logits.change.gather(1, columns - part.start), picked)
            values = logits.value.float()
            now.append(self.decoder.softmax.summary(values + logits.change, temperature))
            then.append(self.decoder.softmax.summary(values, temperature))
        return (picked / temperature - (combine(now)[0] - combine(then)[0]))[:, 0]
