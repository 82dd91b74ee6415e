"""The Triton draw at a real vocabulary and on many rows, where a race between a GPU's threads would show."""

import pytest
import torch

from tests.gpu.test_steps import on_gpu, slowly
from trainer.kernels.protocol import DrawSettings
from trainer.kernels.torch.draw import draw as torch_draw

SIZES = [pytest.param("cpu", 4, 3000, marks=slowly), pytest.param("cuda", 512, 151936, marks=on_gpu)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("top_p", "top_k"), [(0.95, 0), (0.8, 20)])
@pytest.mark.parametrize(("device", "rows", "width"), SIZES)
def test_the_draw_repeats_exactly_and_is_that_of_torch(device, rows, width, top_p, top_k):
    pytest.importorskip("triton")
    if device == "cuda" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU takes the torch back end")
    from trainer.kernels.triton.draw import draw

    torch.manual_seed(0)
    # The rows run from nearly flat to nearly certain, and bf16 gives them ties, as vLLM's logits have.
    logits = (torch.randn(rows, width) * torch.linspace(0.1, 8, rows)[:, None]).bfloat16().float().to(device)
    seeds, counts = torch.randint(2**62, (2, rows)).to(device)
    given = logits, seeds, counts % 3000, DrawSettings(width - 271, temperature=0.6, top_p=top_p, top_k=top_k)
    first, expected = draw(*given), torch_draw(*given)
    for _ in range(20 if device == "cuda" else 1):
        torch.testing.assert_close(tuple(draw(*given)), tuple(first), rtol=0, atol=0)
    same = first.token == expected.token  # Rounding may move the edge of a nucleus, and so, rarely, a token.
    assert same.float().mean() >= 0.99
    torch.testing.assert_close(first.logp[same], expected.logp[same], rtol=0, atol=1e-3)
    torch.testing.assert_close(first.entropy, expected.entropy, rtol=0, atol=1e-3)
