"""The traced metrics: the count itself against what kernels really touch, and the bounds that the GPU path keeps."""

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder
from triton.runtime.jit import KernelInterface

from benchmarks.draws import EVALUATION, count_reads, zipf_logits
from benchmarks.modelled import Backend, Gpu, stalls
from benchmarks.synthetic import REAL, SMALL
from benchmarks.trace import Lengths, tracing, triton_launch
from tests.kernels.test_triton import make
from trainer.kernels.protocol import Seats
from trainer.sampler import Sampling
from trainer.system.transfers import to_device


def test_torchs_operations_are_counted_as_by_hand():
    x, weight, table = (torch.empty(size, device="meta") for size in ((5, 7), (3, 7), (1000, 7)))
    ids = torch.zeros(5, dtype=torch.long, device="meta")
    with tracing() as trace:
        x @ weight.T
        x.view(-1)[:10].add_(1)
        x.copy_(table[ids])
        x * weight[0].expand(5, 7)
    counted = [(launch.fixed_bytes, launch.flops) for launch in trace.launches]
    product = 4 * (35 + 21 + 15), 210 * (989 / 67)  # In fp32 it has no tensor cores.
    assert counted == [product, (80, 0), (40 + 280, 0), (280, 0), (4 * (35 + 7 + 35), 0)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches Triton's interpreter")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_kernels_count_is_what_it_loads_and_stores(monkeypatch):
    launches, launcher = [], KernelInterface.__getitem__

    def counting(method, mask_at):
        def counted(self, *args, **kwargs):
            launches[-1][1] += int(np.sum(args[mask_at].data)) * args[0].get_element_ty().primitive_bitwidth // 8
            return method(self, *args, **kwargs)

        return counted

    def watched(kernel, grid):
        def launch(*args, **kwargs):
            launches.append([triton_launch(kernel, args, kwargs), 0])
            launcher(kernel, grid)(*args, **kwargs)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", watched)
    for name, mask_at in (("create_masked_load", 1), ("create_masked_store", 2)):
        monkeypatch.setattr(InterpreterBuilder, name, counting(getattr(InterpreterBuilder, name), mask_at))
    decoder, own, prompts = make("bf16", 12, 2, 128), [700, 3, 64, 130], [(90, 3), (530, 1)]
    cache = decoder.cache_type(decoder, 1, (4, 3016), (3, 1024), torch.device("cpu"))
    cache.open(4000, (2, 530))
    cache.pool.zero_()
    cache.reserve([tokens + 1 for tokens in own])
    places = own, [0, 0, 1, 0], [0, 1, 0, 2], [[0, 1, 3], [2, 0, 0], [0, 0, 0]], [90, 530, 1000]
    cache.attend(0, Seats(*map(torch.tensor, places)), *torch.randn(4, 16, 128).bfloat16().split([12, 2, 2], dim=1))
    logits, numbers = torch.randn(2, 20000), torch.arange(2)
    decoder.draw(logits, numbers, numbers, Sampling(20000))
    decoder.softmax.summary(logits, 1.0)
    decoder.softmax.unnormalised(logits, 1.0, logits[:, 0])
    decoder.softmax.gradient(logits, 1.0, logits[:, :1], logits[:, :1], numbers[:, None], logits[:, :1])
    x = torch.randn(1, 1536, requires_grad=True)  # more rows would read the gain again, which stays in a GPU's cache
    total, hidden = decoder.add_norm(x, x.bfloat16(), torch.ones(1536, requires_grad=True))
    (total.sum() + decoder.gate(hidden).sum()).backward()

    assert len(launches) == 12
    for launch, moved in launches:
        assert launch.bytes(Lengths(own, prompts)) == pytest.approx(moved, rel=0.02), launch.name


@pytest.mark.skipif(torch.cuda.is_available(), reason="it watches Triton's interpreter")
def test_top_p_reads_the_logits_hardly_more_than_once():
    assert 1 < count_reads(zipf_logits(151936, 2), EVALUATION) < 1.05


def test_what_holds_the_host_up_is_counted():
    here, there = torch.ones(3), torch.ones(3, device="meta")
    with tracing() as blocking:
        here.to("meta"), there.copy_(here), torch.tensor([1], device="meta"), there.new_tensor([1])
    with tracing() as waiting:
        there.cpu(), there.sum().item(), there.tolist(), there.nonzero(), bool(there.any())
    with tracing() as free:
        to_device([1, 2], there.device), to_device(here, there.device), there.half(), torch.as_tensor(there), here.sum()
    assert [(t.blocking_copies, t.waits) for t in (blocking, waiting, free)] == [(4, 0), (0, 5), (0, 0)]


@pytest.mark.parametrize("name", ["triton", pytest.param("torch", marks=pytest.mark.slow)])
def test_a_training_pass_never_holds_the_host_up(name):
    policy = Backend(name, SMALL.config).policy
    assert stalls(policy) == stalls(policy, masked=True) == (0, 0)


@pytest.fixture(scope="module")
def triton():
    return Backend("triton")


@pytest.mark.parametrize("rows", [8, 512])
def test_a_decode_step_has_few_launches_and_moves_little_but_weights_and_keys(triton, rows):
    trace, lengths = triton.decode_step(REAL.lengths(rows), 1024)
    assert len(trace.launches) <= 350 and 1 < trace.bytes(lengths) / triton.least_bytes(lengths) <= 1.3


@pytest.mark.slow
def test_an_update_pass_moves_half_of_what_torchs_does(triton):
    assert triton.update_pass().bytes() <= Backend("torch").update_pass().bytes() / 2


@pytest.mark.slow
def test_the_default_rollout_runs_all_at_once_near_its_roofline(triton):
    modelled, rows = triton.rollout(1024, Gpu())
    assert rows == 1024 and triton.roofline(Gpu()) < modelled <= 14
