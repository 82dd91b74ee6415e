"""Each kernel of the triton back end against float64, at odd sizes. Without a GPU they run in Triton's interpreter."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers import TopKLogitsWarper, TopPLogitsWarper

from trainer.kernels.choice import build_decoder
from trainer.kernels.protocol import Seats
from trainer.kernels.torch.draw import nucleus_floor
from trainer.kernels.verify import stand_in
from trainer.model.fast import head
from trainer.sampler import Sampling
from trainer.system.hardware import Hardware

pytest.importorskip("triton")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ERROR = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 0.02}  # of the largest number in a row
each_precision = pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that a mask hides


@pytest.fixture(autouse=True)
def seeded_on_the_device():
    torch.manual_seed(0)
    with DEVICE:
        yield


def make(precision="fp32", heads=6, key_heads=2, size=20):
    if DEVICE.type == "cuda" and torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("this GPU takes the torch back end")
    config = SimpleNamespace(num_attention_heads=heads, num_key_value_heads=key_heads, head_dim=size, rms_norm_eps=1e-5)
    return build_decoder(stand_in(config, DEVICE), Hardware(DEVICE, precision, triton=True))


def assert_near(ours, exact, dtype):
    ours, exact = (x.reshape(len(x), -1) if x.ndim > 1 else x[None] for x in (ours, exact))
    limit = ERROR[dtype] * exact.abs().amax(1, keepdim=True).clamp(min=exact.abs().mean())
    assert ours.shape == exact.shape and ((ours - exact).abs() <= limit).all(), (ours - exact).abs().max()


def assert_same_function(ours, exact, inputs, dtype, noise=torch.randn):
    """Outputs, and the gradients that two passes leave."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    for _ in range(2):
        outputs, expected = ours(*inputs), exact(*doubles)
        gradients = [noise(y.shape).to(y.dtype) for y in outputs]
        torch.autograd.backward(outputs, gradients)
        torch.autograd.backward(expected, [gradient.double() for gradient in gradients])
    for pair in zip([*outputs, *(x.grad for x in inputs)], [*expected, *(x.grad for x in doubles)], strict=True):
        assert_near(*pair, dtype)


@pytest.mark.quick_cases(3)
@each_precision
@pytest.mark.parametrize(("rows", "width"), [(1, 3), (11, 75), (5, 1537)])
def test_add_and_norm(precision, rows, width, monkeypatch):
    monkeypatch.setattr("trainer.kernels.triton.norm.PARTS", 4)
    decoder = make(precision)
    x, pending, gain = torch.randn(rows, width) * 3, torch.randn(rows, width).to(decoder.dtype), torch.randn(width)

    def exact(x, pending, gain):
        return x + pending, F.rms_norm(x + pending, [width], gain, 1e-5)

    assert_same_function(decoder.add_norm, exact, [x, pending, gain], decoder.dtype)
    for used in (slice(2), slice(1), slice(1, 2)):
        assert_same_function(
            lambda x, used=used: decoder.add_norm(x, None, gain)[used],
            lambda x, used=used: exact(x, 0, gain.double())[used],
            [x],
            decoder.dtype,
        )


@each_precision
@pytest.mark.parametrize("normed", [False, True])
def test_rotation(precision, normed):
    decoder, positions = make(precision), torch.tensor([0, 1, 7, 30, 2])
    angles = (positions[:, None, None] * decoder.frequencies).double()

    def exact(qkv):
        turned = torch.complex(*qkv[:, :8].chunk(2, dim=2)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], dim=2).split([6, 2], dim=1)

    def ours(qkv):
        pair = decoder.rotate_pair(qkv[:, :8], decoder.rotation(positions))
        assert {x.dtype for x in pair} == {decoder.dtype}
        return pair

    assert_same_function(
        ours, exact, [torch.randn(5, 10, 20).to(torch.float32 if normed else decoder.dtype)], decoder.dtype
    )


@each_precision
def test_an_mlp_whose_second_pass_adds_to_the_gradients_in_place(precision):
    decoder = make(precision)
    products = decoder.products

    def ours(x, bias, gate, up, down):
        return [products.linear(decoder.gate(products.biased_linear(x, bias, gate, up)), down)]

    def exact(x, bias, gate, up, down):
        return [(F.silu(x @ gate.T + bias[:45]) * (x @ up.T + bias[45:])) @ down.T]

    weights = [(torch.randn(size) / 8).to(decoder.dtype).float() for size in ((45, 75), (45, 75), (75, 45))]
    inputs = [torch.randn(13, 75).to(decoder.dtype), torch.randn(90).to(decoder.dtype), *weights]
    assert_same_function(ours, exact, inputs, decoder.dtype)


@pytest.mark.quick_cases(3)
@each_precision
@pytest.mark.parametrize(("trained", "picks"), [(True, 1), (True, 3), (False, 1)])
def test_a_head_tied_to_the_embeddings(precision, trained, picks, monkeypatch):
    monkeypatch.setitem(head.SLICE_LOGITS, DEVICE.type, 5 * 384)  # three slices, the last one short
    monkeypatch.setattr("trainer.kernels.triton.softmax.BLOCK", 256)
    decoder, inputs = make(precision), torch.tensor([3, 0, 3, 800, 7])
    ids = torch.tensor([[0, 383, 0], [384, 1, 2], [800, 255, 256], [767, 768, 9], [5, 5, 5]])[:, :picks]
    table = (torch.randn(801, 18) / 2).to(decoder.dtype).float()
    entropies = []

    def ours(x, weight=table):
        module = torch.nn.Embedding(801, 18, padding_idx=0)
        del module.weight
        module.weight = weight
        embedded = decoder.embed(module, inputs, tied=True)
        arguments = x, weight, ids
        logp, entropy = head.choose_head(*arguments).apply(*arguments, 0.7, decoder.softmax, decoder.products)
        entropies.append(entropy)
        return [logp, embedded][: 1 + trained]

    def exact(x, weight=table):
        logp = (x @ weight.double().T / 0.7).log_softmax(1)
        assert_near(entropies.pop(), -(logp.exp() * logp).sum(1), decoder.dtype)
        return [logp.gather(1, ids), F.embedding(inputs, weight, 0)][: 1 + trained]

    # One sign throughout: where the tokens' terms cancel, a row of the table's gradient would be rounding alone.
    assert_same_function(
        ours, exact, [torch.rand(5, 18).to(decoder.dtype), table][: 1 + trained], decoder.dtype, torch.rand
    )


@pytest.mark.quick_cases(2)
@each_precision
@pytest.mark.parametrize("temperature", [1, 0.3])
def test_softmax_over_a_real_vocabulary(precision, temperature):
    decoder, logits = make(precision), torch.randn(4, 50257) * torch.tensor([[0.1], [3], [30], [0.1]])
    logits[0, :5000], logits[3, 0] = -torch.inf, 17
    scaled = logits.double() / temperature
    logp, normaliser = scaled.log_softmax(1), scaled.logsumexp(1)
    floor = torch.tensor([-torch.inf, 99, 0, 0])
    floored, probabilities = decoder.softmax.unnormalised(logits, temperature, floor)
    torch.testing.assert_close(floored[0], scaled.amax(1).float().maximum(floor))
    assert_near(probabilities, (scaled - floored[0][:, None]).exp(), decoder.dtype)
    peak, mass, moment = decoder.softmax.summary(logits, temperature).double()
    exact = normaliser, -(logp.exp() * logp).nansum(1)
    torch.testing.assert_close((peak + mass.log(), mass.log() - moment / mass), exact, atol=5e-5, rtol=1e-6)
    scale, columns, extra = torch.randn(4, 1), torch.tensor([[0, 50256, 0]] * 4), torch.randn(4, 3)
    gradient = decoder.softmax.gradient(logits, temperature, normaliser.float()[:, None], scale, columns, extra)
    assert_near(gradient, (scale * logp.exp()).scatter_add(1, columns, extra.double()), decoder.dtype)


def exponential(seed, counter):
    state = (seed + counter * 0x9E3779B97F4A7C15) % 2**64
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> shift) * multiplier % 2**64
    return -math.log((((state ^ state >> 31) >> 12) + 0.5) / 2**52)


def race(probabilities, seed, count):
    """The draw in Python's own integers and floats."""
    blocks = [block.tolist() for block in probabilities.split(256)]
    first = count * (256 + len(blocks)) + 1
    block = max(range(len(blocks)), key=lambda i: sum(blocks[i]) / exponential(seed, first + 256 + i))
    return 256 * block + max(range(len(blocks[block])), key=lambda i: blocks[block][i] / exponential(seed, first + i))


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("width", "vocabulary"), [(5, 3), (4700, 4001), pytest.param(151936, 151665, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k"), [(1, 1, 0), (0, 0.5, 2), (0.6, 0.95, 0), (1.3, 0.5, 40), (1, 1, 2)]
)
def test_the_draw(width, vocabulary, temperature, top_p, top_k):
    draws, spreads = random.Random(0), torch.tensor([0.1, 1, 2, 2, 3, 30])
    logits = torch.randn(6, width) * spreads[:, None] + torch.tensor([[0], [-50], [50], [0], [0], [0]])
    logits[3, vocabulary], logits[4, : vocabulary // 2] = 12, -torch.inf
    seeds, counts = [draws.getrandbits(63) for _ in range(6)], [0, 1, 2, 700, 2999, 40000]
    sampling = Sampling(vocabulary, temperature=temperature, top_p=top_p, top_k=top_k, support_size=2)
    drawn = make().draw(logits, torch.tensor(seeds), torch.tensor(counts), sampling)

    logp = (logits.double() / (temperature or 1)).log_softmax(1)
    kept = TopKLogitsWarper(top_k or vocabulary)(None, logp[:, :vocabulary])
    kept = TopPLogitsWarper(top_p)(None, kept).softmax(1)
    assert drawn.token.tolist() == (list(map(race, kept, seeds, counts)) if temperature else kept.argmax(1).tolist())
    exact = logp[range(6), drawn.token], -(logp.exp() * logp).nansum(1), logp.topk(2).indices, logp.topk(2).values
    torch.testing.assert_close(tuple(drawn[1:]), exact, check_dtype=False, atol=3e-5, rtol=1e-6)


def lowest_kept(logits, vocabulary, temperature, *cuts):
    """Run the search for each cut in turn. Return each row's lowest drawable logit, and each block's drawable mass."""
    from trainer.kernels.triton.draw import SEARCH_TILE, _raise_floor, _sum_blocks

    (rows, width), block = logits.shape, 16
    sizes, floors = (width, vocabulary, temperature), torch.zeros(rows, dtype=torch.int32)
    sums = torch.full((rows, 5, -(-width // block)), torch.nan)
    _sum_blocks[rows, 1](logits, sums, *sizes, True, block, 64)
    for keep, by_count in cuts:
        _raise_floor[(rows,)](logits, floors, sums, *sizes, float(keep), by_count, block, 64, SEARCH_TILE)
    masses = sums[:, 3].double() * ((sums[:, 0] - sums[:, 0].amax(1, keepdim=True)).double() / temperature).exp()
    return torch.where(floors < 0, floors & 0x7FFFFFFF, ~floors).view(torch.float32), masses


@pytest.mark.parametrize(("keep", "by_count"), [(1e-6, False), (0.3, False), (0.999, False), (1, True), (77, True)])
def test_the_search_keeps_what_sorting_keeps(keep, by_count):
    logits = torch.randn(4, 301) * torch.tensor([[0.01], [2], [40], [3]])
    logits[3] = logits[3].round()  # ties, among them 0 and -0, are kept or dropped together
    ordered = logits[:, :300].sort(descending=True).values
    mass = (ordered.double() / 0.8).softmax(1)
    count = torch.full((4,), keep) if by_count else (mass.cumsum(1) - mass < keep).sum(1)
    assert torch.equal(lowest_kept(logits, 300, 0.8, (keep, by_count))[0], ordered[range(4), count - 1])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("top_k", "top_p"), [(3, 0.99), (40, 0.9), (0, 0.95), (0, 0.5), (0, 0.9999), (900, 0.95)])
def test_the_nucleus_is_that_of_the_torch_back_end(top_k, top_p):
    logits = torch.randn(6, 1008) * torch.tensor([[1], [3], [3], [3], [8], [1]])
    logits[1] = logits[1].sort(descending=True).values - 40  # The likely ids share a block, and all are negative.
    logits[2, 990], logits[2, 1000] = 20, 25  # The best ids of all cannot be drawn.
    logits[3, 100:900], logits[5, 5] = -torch.inf, 9
    found, masses = lowest_kept(logits, 985, 0.7, *[(top_k, True)] * bool(top_k), (top_p, False))

    probabilities = (logits / 0.7).softmax(1)[:, :985]
    if top_k:
        probabilities = probabilities * (probabilities >= probabilities.topk(top_k).values[:, -1:])
    nucleus = probabilities >= nucleus_floor(probabilities, top_p)
    assert torch.equal(logits[:, :985] >= found[:, None], nucleus)
    weights = ((logits - logits.amax(1, keepdim=True)).double() / 0.7).exp()[:, :985] * nucleus
    torch.testing.assert_close(masses[:, :62], F.pad(weights, (0, 7)).view(6, 62, 16).sum(2), rtol=1e-4, atol=0)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_p": 0.9}])
def test_a_row_that_is_not_finite_gives_nan_and_a_valid_id(settings):
    logits = torch.randn(4, 600)
    logits[0], logits[1, 300], logits[2, 7] = torch.nan, torch.nan, torch.inf
    drawn = make().draw(logits, torch.arange(4), torch.arange(4), Sampling(513, **settings))
    assert drawn.logp.isnan().tolist() == [True, True, True, False]
    assert 0 <= drawn.token.min() <= drawn.token.max() < 513


def softmax_attention(q, k, v):
    k, v = (x.repeat_interleave(len(q) // x.shape[1], dim=1) for x in (k, v))
    return torch.einsum("hj,jhd->hd", (torch.einsum("hd,jhd->hj", q, k) / q.shape[1] ** 0.5).softmax(1), v)


@pytest.mark.quick_cases(1)
@each_precision
@pytest.mark.parametrize(
    "shape", [(6, 2, 20), *(pytest.param(s, marks=pytest.mark.slow) for s in ((12, 2, 128), (2, 2, 8), (40, 1, 80)))]
)
def test_decode_attention_reads_only_what_each_row_has(precision, shape, monkeypatch):
    monkeypatch.setattr("trainer.kernels.triton.cache.CHUNK", 128)
    monkeypatch.setattr("trainer.kernels.triton.cache.MOST_QUERIES", 16 if shape[2] == 20 else 128)
    decoder, (heads, key_heads, size) = make(precision, *shape), shape

    def random_heads(tokens, count):
        return torch.randn(tokens, count, size).to(decoder.dtype)

    prompt_lengths, counts = [131, 0, 64, 9], [0, 63, 64, 128, 261, 1, 5, 127, 2]
    seated = [(0, 6), (0, 0), (1, 0), (2, 3), (0, 5), (0, 1), (0, 2), (0, 3), (2, 0)]  # the last prompt has no reader
    cache = decoder.cache_type(decoder, 2, (12, 264), (4, 136), DEVICE)
    cache.open(20 * 64, (4, 136))
    cache.pool[1:] = torch.nan
    random.Random(0).shuffle(cache.free)
    cache.reserve([count + 2 for count in counts])
    prompts, own = ([random_heads(n, 2 * key_heads) for n in lengths] for lengths in (prompt_lengths, counts))
    for slot, stored in enumerate(prompts):
        cache.store_prompt(1, torch.full((len(stored),), slot), torch.arange(len(stored)), *stored.chunk(2, dim=1))
    for row, stored in enumerate(own):
        cache.store_row(1, row, *stored.chunk(2, dim=1))
    readers = torch.zeros(4, 7, dtype=torch.long)
    for row, seat in enumerate(seated):
        readers[seat] = row
    slots, lanes = torch.tensor([*seated, (0, 0), (0, 0)]).T  # two rows of padding

    for step in range(2):  # the second reads what the first wrote
        seats = Seats(torch.tensor([*counts, 0, 0]) + step, slots, lanes, readers, torch.tensor(prompt_lengths))
        q, new = (random_heads(11, heads + 2 * key_heads) * 2).split([heads, 2 * key_heads], dim=1)
        output = cache.attend(1, cache.locate(seats, 264), q, *new.chunk(2, dim=1))
        assert output.isfinite().all() and cache.pool[1:, 0].isnan().all()
        for row, (slot, _) in enumerate(seated):
            own[row] = torch.cat([own[row], new[row, None]])
            keys_values = torch.cat([prompts[slot], own[row]]).double().chunk(2, dim=1)
            assert_near(output[row], softmax_attention(q[row].double(), *keys_values), decoder.dtype)
