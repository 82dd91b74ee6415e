"""The counts behind `benchmarks.families`, against counts by hand and by torch."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import families
from benchmarks.measure import Limits
from benchmarks.modelled import META, Gpu, stalls
from benchmarks.roofline import Demand, rollout_seconds
from benchmarks.trace import tracing
from tests.tiny import CONFIGS
from trainer.types import Completion


def tiny_config(kind):
    return AutoConfig.for_model(kind, **CONFIGS[kind], vocab_size=288)


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_moe"])
def test_active_parameters_are_those_that_multiply_a_token(kind):
    config = tiny_config(kind)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager", experts_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(5)[None])
    # The router is a bare weight and no linear layer, and is left out.
    routers = config.num_hidden_layers * config.hidden_size * getattr(config, "num_experts", 0)
    active = families.demand_of(config).active
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == 2 * 5 * (active + routers)
    assert families.demand_of(families.dense_twin(config)).active == pytest.approx(active, rel=0.01)


def test_the_roofline_reads_a_window_the_chosen_experts_and_a_state():
    def read(demand):  # Two rows draw four tokens each, after a prompt of ten. A number has two bytes.
        return rollout_seconds(demand, [10], [4, 4], 2, 2, Limits(math.inf, 1))

    # The rows' own keys are 0.5, 1.5, 2.5 and 3 within the window, and the prompt fills the rest of it once.
    assert read(Demand(0, 0, {3: (0, 1)})) == 2 * 2 * (2 * 7.5 + 4.5)
    assert read(Demand(0, 0, {}, experts=16, routed=0.25)) == 4 * 2 * 16 * 7 / 16
    assert read(Demand(0, 0, {}, state=5)) == 8 * 2 * 4 * 5


def test_a_plain_pass_is_traced_alike_when_its_shapes_are_known_and_never_holds_the_host_up():
    config, completions = tiny_config("gemma3_text"), [Completion((0,) * 3, [0] * 19)]
    policy, traces = families.plain_policy(config, "none"), []
    for _ in range(2):
        policy.zero_grad()
        with tracing() as trace:
            policy(completions, torch.zeros(19, 1, dtype=torch.long, device=META))[0].sum().backward()
        traces.append(trace.launches)
    assert traces[0] == traces[1]
    # A body's weight meets 21 tokens in three products, and the head's meets 19 in four. All are in bf16.
    demand = families.demand_of(config)
    assert sum(one.flops for one in traces[0] if one.name == "mm") == 2 * (63 * demand.body + 76 * demand.head)
    assert stalls(policy) == (0, 0)


@pytest.mark.slow
def test_a_whole_row_of_the_table(monkeypatch):
    requests = families.default_requests()[:8]
    for module in ("families", "modelled"):
        monkeypatch.setattr(f"benchmarks.{module}.default_requests", lambda: requests)
    monkeypatch.setattr("benchmarks.modelled.PROMPTS", 1)
    monkeypatch.setattr(families, "TRACED_GROUPS", 1)
    own, dense = families.steps_of(families.Family(tiny_config("gemma3_text")), Gpu())
    assert own.vllm < dense.vllm, "a window must save reads"
    assert own.builtin > dense.builtin and own.training > dense.training > 0 and own.ratios > dense.ratios > 0
