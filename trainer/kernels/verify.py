"""Compare each kernel with torch's, forwards and backwards, on small inputs that have the model's own widths."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from rewards.errors import UserError
from trainer.kernels.packing import pack
from trainer.kernels.protocol import DrawSettings, Seats
from trainer.kernels.torch.decoder import Decoder, attention_shape
from trainer.kernels.torch.pairs import Pair
from trainer.types import Completion

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.04}  # These are shares of a norm.
TOKENS, LEAST_VOCABULARY = 7, 4500
TILES = (16, 32, 64, 128)  # A GPU uses different instructions for each of these numbers of queries a prompt.


def stand_in(config: Any, device: torch.device) -> Any:
    """Imitate the few parts of a model that a back end reads, so that no weights need to be loaded."""
    frequencies = 0.9 ** torch.arange(attention_shape(config)[2] // 2, device=device)
    rotary = SimpleNamespace(inv_freq=frequencies, attention_scaling=1.0)
    return SimpleNamespace(config=config, device=device, model=SimpleNamespace(rotary_emb=rotary))


def failing_kernels(ours: Decoder, reference: Decoder, model: Any, only: Sequence[str] = ()) -> dict[str, str]:
    """Find the kernels that raise or that disagree with the reference. Map each one's name to what went wrong."""
    faults = {}
    for name in only or Trial.KERNELS + (() if ours.dtype == torch.float32 else Trial.HALF_KERNELS):
        expected = getattr(Trial(reference, model), name)()
        try:
            pairs = zip(getattr(Trial(ours, model), name)(), expected, strict=True)
            gap = torch.stack([(a.double() - b.double()).norm() / b.double().norm() for a, b in pairs]).max().item()
        except Exception as error:  # A compiler, a driver and a missing library each raise errors of their own.
            faults[name] = describe_error(error)
            _require_working(model.device, name)
            continue
        if not gap <= TOLERANCE[ours.dtype]:
            faults[name] = f"it is off by {gap:.2g} of the result's norm"
    return faults


def describe_error(error: Exception) -> str:
    """Give the error's type and the end of its message, which is where a compiler states the cause."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-200:]}"


def _require_working(device: torch.device, kernel: str) -> None:
    """Stop the run if the kernel has broken the GPU, as an illegal address does for the rest of the process."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        remedy = "hardware.attention=sdpa" if kernel == "attend" else "hardware.kernels=torch"
        raise UserError(f"kernel `{kernel}` left the GPU unusable ({describe_error(error)}); set {remedy}") from error


class Trial:
    """Each method runs the kernel of its name on seeded inputs, and returns all its outputs and gradients."""

    KERNELS = ("embed", "add_norm", "rotate_pair", "gate", "products", "attend", "softmax", "draw", "cache_type")
    HALF_KERNELS = ("pairs",)  # A run in fp32 never uses these.

    def __init__(self, decoder: Decoder, model: Any) -> None:
        self.decoder, self.config, self.device = decoder, model.config, model.device
        self.vocabulary = max(LEAST_VOCABULARY, 0 if self.device.type == "cpu" else self.config.vocab_size)
        self.generator = torch.Generator().manual_seed(0)

    def embed(self) -> list[Tensor]:
        table = nn.Embedding.from_pretrained(self._fp32(9, 16), freeze=False, padding_idx=1)
        return self._twice(lambda _: self.decoder.embed(table, self._ids([3, 1, 3, 8]), False), table.weight)

    def add_norm(self) -> list[Tensor]:
        width = self.config.hidden_size
        x, pending, weight = self._fp32(TOKENS, width), self._random(TOKENS, width), self._fp32(width)
        alone = self._twice(lambda x, weight: self.decoder.add_norm(x, None, weight), x.clone(), weight.clone())
        return alone + self._twice(self.decoder.add_norm, x, pending, weight)

    def rotate_pair(self) -> list[Tensor]:
        decoder = self.decoder
        rotation, turned = decoder.rotation(self._ids(range(TOKENS))), decoder.heads + decoder.kv_heads
        return self._twice(lambda qkv: decoder.rotate_pair(qkv[:, :turned], rotation), self._qkv(TOKENS))

    def gate(self) -> list[Tensor]:
        return self._twice(self.decoder.gate, self._random(TOKENS, 2 * self.config.intermediate_size))

    def products(self) -> list[Tensor]:
        products, x, weights = self.decoder.products, self._random(TOKENS, 48), (self._fp32(32, 48), self._fp32(16, 48))
        packed, total = products.prepack(weights, x.dtype), self._fp32(TOKENS, 48)
        biased = products.affine(x, packed, self._random(48))
        products.add_product(biased, x, packed)
        products.add_input_gradient(total, x, self._random(48, 48))
        results = [biased, total, products.product_fp32(x, packed), *self._twice(products.linear, x, *weights)]
        x, bias, weight = self._random(TOKENS, 48), self._random(48), self._fp32(48, 48)
        return results + self._twice(products.biased_linear, x, bias, weight)

    def attend(self) -> list[Tensor]:
        layout = pack([Completion((0,) * 9, [0] * length) for length in (5, 3)], self.device)
        return self._twice(lambda qkv: self.decoder.attend(layout, *self._split(qkv)), self._qkv(len(layout.ids)))

    def softmax(self) -> list[Tensor]:
        softmax, logits = self.decoder.softmax, self._fp32(3, self.vocabulary) * 3
        normaliser, columns = (logits / 0.7).logsumexp(1, keepdim=True), self._ids([[0, self.vocabulary - 1]] * 3)
        summary, probabilities = softmax.unnormalised(logits.clone(), 0.7, self._fp32(3) + 16)
        gradient = softmax.gradient(logits.clone(), 0.7, normaliser, self._fp32(3, 1), columns, self._fp32(3, 2))
        return [*softmax.summary(logits.clone(), 0.7), *summary, probabilities, gradient]

    def draw(self) -> list[Tensor]:
        logits, results = self._fp32(3, self.vocabulary) * 2, []
        seeds, counts = self._ids([1, 2**62 + 5, 3]), self._ids([0, 9, 4000])
        for temperature, top_p, top_k in ((1.0, 1.0, 0), (0.7, 0.6, 20), (0.0, 1.0, 0)):
            settings = DrawSettings(
                self.vocabulary - 300, temperature=temperature, top_p=top_p, top_k=top_k, support_size=2
            )
            token, *rest = self.decoder.draw(logits, seeds, counts, settings)
            results += [token[:, None] == torch.arange(self.vocabulary, device=self.device), *rest]
        return results

    def cache_type(self) -> list[Tensor]:
        counts, prompts = [600, 0, 64], [70, 0]
        cache = self.decoder.cache_type(self.decoder, 2, (3, 608), (2, 72), self.device)
        cache.open(3 * 608, (2, 72))
        widths = [max(2, tile * self.decoder.kv_heads // self.decoder.heads) for tile in TILES]
        cache.reserve([count + len(widths) for count in counts])
        cache.store_prompt(1, self._ids([0] * 70), self._ids(range(70)), *self._split(self._qkv(70))[1:])
        for row, count in enumerate(counts):
            cache.store_row(1, row, *self._split(self._qkv(count))[1:])
        results: list[Tensor] = []
        for step, lanes in enumerate(widths):  # Each step reads what the steps before it wrote.
            readers = [[2] + [0] * (lanes - 1), [1] + [0] * (lanes - 1)]
            places = [count + step for count in counts], [0, 1, 0], [lanes - 1, 0, 0], readers, prompts
            results += cache.attend(1, cache.locate(Seats(*map(self._ids, places)), 608), *self._split(self._qkv(3)))
        return results

    def pairs(self) -> list[Tensor]:
        pairs, width = self.decoder.pairs, self.config.hidden_size

        def pair(*shape: int, dtype: torch.dtype = pairs.dtype) -> Pair:
            return Pair(self._fp32(*shape).to(dtype), (self._fp32(*shape) / 1000).to(dtype))

        layout = pack([Completion((0,) * 9, [0] * length) for length in (70, 3)], self.device)
        x, gain, weight = pair(TOKENS, width, dtype=torch.float32), self._fp32(width), self._fp32(32, width)
        normed = pairs.add_norm(x, pair(TOKENS, width), gain + self._fp32(width) / 1000, gain)
        qkv = pair(len(layout.ids), self.decoder.heads + 2 * self.decoder.kv_heads, self.decoder.head_size)
        attended = pairs.attend(layout, *map(Pair, *map(self._split, qkv)))
        projected = pairs.linear(normed, [weight + self._fp32(32, width) / 1000], [weight])
        return [*x, *normed, *attended, *projected, *pairs.gate(pair(TOKENS, 2 * self.config.intermediate_size))]

    def _twice(self, function: Callable[..., Any], *inputs: Tensor) -> list[Tensor]:
        """Return the outputs and gradients of two runs, since some kernels add to an existing gradient in place."""
        for x in inputs:
            x.requires_grad_()
        for _ in range(2):
            with torch.enable_grad():
                result = function(*inputs)
                outputs = [result] if isinstance(result, Tensor) else list(result)
                torch.stack([(y.float() * self._fp32(*y.shape)).sum() for y in outputs]).sum().backward()
        return [*(y.detach() for y in outputs), *(x.grad for x in inputs if x.grad is not None)]

    def _qkv(self, tokens: int) -> Tensor:
        return self._random(tokens, self.decoder.heads + 2 * self.decoder.kv_heads, self.decoder.head_size)

    def _split(self, qkv: Tensor) -> Sequence[Tensor]:
        return qkv.split([self.decoder.heads, self.decoder.kv_heads, self.decoder.kv_heads], dim=1)

    def _fp32(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(self.device)

    def _random(self, *shape: int) -> Tensor:
        return self._fp32(*shape).to(self.decoder.dtype)

    def _ids(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)
