"""Each back end's operations on a value and its change, against two evaluations in float64."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from trainer.kernels.choice import build_decoder
from trainer.kernels.packing import pack
from trainer.kernels.torch.pairs import Pair
from trainer.kernels.verify import stand_in
from trainer.system.hardware import Hardware
from trainer.types import Completion

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
HEADS, KEY_HEADS, HEAD = 6, 2, 20
BACK_ENDS = [("torch", "bf16"), ("torch", "fp16"), ("cpu", "bf16"), ("triton", "bf16"), ("triton", "fp16")]
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # numpy's, about lanes that a mask hides
    pytest.mark.parametrize("size", [1e-4, 1.0]),  # The first change is far below one rounding of the value.
    pytest.mark.quick_cases(4),
]


@pytest.fixture(params=BACK_ENDS, ids="-".join)
def pairs(request):
    name, precision = request.param
    if name == "triton":
        pytest.importorskip("triton")
    if DEVICE.type == "cuda" and (name == "cpu" or (name == "triton" and torch.cuda.get_device_capability()[0] < 8)):
        pytest.skip("this back end does not run on this GPU")
    shape = {"num_attention_heads": HEADS, "num_key_value_heads": KEY_HEADS, "head_dim": HEAD}
    config = SimpleNamespace(**shape, rms_norm_eps=1e-5, hidden_size=76, intermediate_size=76)
    torch.manual_seed(0)
    hardware = Hardware(DEVICE, precision, native=name == "cpu", triton=name == "triton")
    with DEVICE:
        yield build_decoder(stand_in(config, DEVICE), hardware).pairs


def random_pair(dtype, size, *shape):
    return Pair(torch.randn(shape).to(dtype), (size * torch.randn(shape)).to(dtype))


def in_float64(function, *inputs):
    then = function(*(x.value.double() for x in inputs))
    return Pair(then, function(*(x.value.double() + x.change.double() for x in inputs)) - then)


def assert_near(ours, exact):
    for part, true in zip(ours, exact, strict=True):
        assert part.shape == true.shape
        assert ((part - true).flatten(1).norm(dim=1) < 0.02 * true.flatten(1).norm(dim=1)).all()


def test_add_and_norm(pairs, size):
    x, pending = random_pair(torch.float32, size, 11, 75), random_pair(pairs.dtype, size, 11, 75)
    gain = random_pair(torch.float32, size, 75)
    total = in_float64(torch.add, x, pending)
    normed = in_float64(lambda x, gain: F.rms_norm(x, [75], gain, 1e-5), total, gain)
    assert_near(pairs.add_norm(x, pending, gain.value + gain.change, gain.value), normed)
    assert_near(x, total)


def test_gate(pairs, size):
    gate_up = random_pair(pairs.dtype, size, 3, 2 * 1100)
    assert_near(pairs.gate(gate_up), in_float64(lambda x: F.silu(x[:, :1100]) * x[:, 1100:], gate_up))


def test_linear(pairs, size):
    # These changes lie below the smallest normal number of fp16.
    x, weight = random_pair(pairs.dtype, size / 50, 9, 76), random_pair(torch.float32, size / 50, 40, 76)
    now = weight.value + weight.change
    exact = in_float64(F.linear, x, Pair(weight.value, now - weight.value))
    assert_near(pairs.linear(x, now.split(24), weight.value.split(24)), exact)
    assert_near(pairs.linear(x, [now], None), in_float64(lambda x: F.linear(x, now.double()), x))


def test_attention(pairs, size):
    layout = pack([Completion((0,) * 40, [0] * length) for length in (1, 70, 33)], DEVICE)
    q, k, v = (random_pair(pairs.dtype, size, len(layout.ids), heads, HEAD) for heads in (HEADS, KEY_HEADS, KEY_HEADS))

    def attention(q, k, v):
        outputs = []
        for queries, keys in zip(q.split(layout.query_sizes), layout.keys.split(layout.key_sizes), strict=True):
            own_keys, own_values = (x[keys].repeat_interleave(HEADS // KEY_HEADS, 1) for x in (k, v))
            scores = torch.einsum("qhd,khd->hqk", queries, own_keys) / HEAD**0.5
            future = torch.ones(len(queries), len(keys)).triu(len(keys) - len(queries) + 1).bool()
            outputs.append(torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(2), own_values))
        return torch.cat(outputs)

    assert_near(pairs.attend(layout, q, k, v), in_float64(attention, q, k, v))
