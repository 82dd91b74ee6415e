"""Run the decoder layer with fused kernels: Liger's where they fit, and Tether's own for the rest."""

from typing import Any

from torch import Tensor, nn

from trainer.kernels.protocol import Drawn, DrawSettings, Rotation
from trainer.kernels.torch.decoder import Decoder
from trainer.kernels.triton.cache import PagedCache
from trainer.kernels.triton.draw import draw
from trainer.kernels.triton.norm import AddNorm
from trainer.kernels.triton.pairs import TritonPairs
from trainer.kernels.triton.products import InPlaceEmbedding, InPlaceProducts
from trainer.kernels.triton.softmax import TritonSoftmax
from trainer.system.hardware import Hardware


class TritonDecoder(Decoder):
    """Liger is imported inside the two kernels that use it, so that without Liger only those two fail their check."""

    cache_type = PagedCache

    def __init__(self, model: Any, hardware: Hardware) -> None:
        super().__init__(model, hardware)
        self.products, self.softmax = InPlaceProducts(hardware.sharded), TritonSoftmax(self.dtype)
        self.pairs = TritonPairs(self.dtype, self.eps, self.products)

    def embed(self, table: nn.Embedding, ids: Tensor, tied: bool) -> Tensor:
        if self.products.running_gradient(table.weight) is None:
            return table(ids)
        return InPlaceEmbedding.apply(table.weight, ids, table.padding_idx)

    def add_norm(self, x: Tensor, pending: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
        return AddNorm.apply(x, pending, weight, self.eps, self.dtype)

    def rotate_pair(self, qk: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor]:
        from liger_kernel.ops.rope import LigerStridedRopeFunction

        cos, sin = (table[:, 0, self.head_size // 2 :] for table in rotation)  # Liger takes the unsigned halves.
        q, k = LigerStridedRopeFunction.apply(*qk[:, None].split([self.heads, self.kv_heads], dim=2), cos, sin)
        return q.squeeze(1).to(self.dtype), k.squeeze(1).to(self.dtype)

    def gate(self, gate_up: Tensor) -> Tensor:
        from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction

        return LigerFusedGateUpSiLUMulFunction.apply(gate_up, False)

    def draw(self, logits: Tensor, seeds: Tensor, counts: Tensor, settings: DrawSettings) -> Drawn:
        return draw(logits.float().contiguous(), seeds.contiguous(), counts.contiguous(), settings)
