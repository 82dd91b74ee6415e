from pathlib import Path

import pytest

from evaluation.files.runs import Run
from evaluation.stats.arms import group_seeds
from trainer.config import Config, comparison_facts


def run(method="quatro", folder="run", finished=True, **settings):
    facts = {"method": method, "comparison": comparison_facts(Config())}
    config = {"seed": 0, "command": "train", "run": facts, "method": {"_target_": method}}
    for key, value in settings.items():
        group, _, leaf = key.rpartition("__")
        (config.setdefault(group, {}) if group else config)[leaf] = value
    return Run(Path(folder), config, {"finished": finished})


def scored(folder):
    return Run(Path(folder), {}, {"Pass@1": 1})


@pytest.mark.parametrize(
    ("runs", "names"),
    [
        ([run(seed=0), run(seed=1)], ["quatro"]),
        ([run(seed=0), run(seed=1, hardware__kernels="triton", hardware__pass_tokens=8192)], ["quatro"]),
        ([run(seed=0), run(seed=1, train__micro_batch_tokens=64, hardware__sample_rows=8)], ["quatro"]),
        (
            [run("quatro", method__delta=0.001), run("dppo", method__delta=0.15), run("gspo")],
            ["quatro", "dppo", "gspo"],
        ),
        (
            [run(method__delta=0.001), run(method__delta=0.01), run("gspo")],
            ["quatro, delta=0.001", "quatro, delta=0.01", "gspo"],
        ),
        (
            [run(method, optim__lr=lr) for method in ("quatro", "gspo") for lr in (1e-6, 0.1)],
            ["quatro, lr=1e-06", "quatro, lr=0.1", "gspo, lr=1e-06", "gspo, lr=0.1"],
        ),
        ([run(model__name="Qwen/Qwen3.5-2B"), run(model__name="google/gemma")], ["Qwen3.5-2B", "gemma"]),
        ([run(model__name="runs/a/model"), run(model__name="runs/b/model")], ["a/model", "b/model"]),
        ([run(adapter__name="none"), run(adapter__name="lora")], ["adapter=none", "lora"]),
        ([run(kl__beta=0.0), run(kl__beta=0.04)], ["kl.beta=0.0", "kl.beta=0.04"]),
        ([run(prompt__system="Think. " * 9), run(prompt__system=None)], ["system #1", "system=null"]),
        ([run(command="sft", optim__name="adamw"), run(command="sft", optim__name="muon")], ["adamw", "muon"]),
        ([run(command="evaluate"), run(), scored("scores/llama")], ["evaluate", "quatro", "llama"]),
        ([scored("a/out"), scored("b/out")], ["a/out", "b/out"]),
        ([run(seed=0), run(seed=1, finished=False)], ["quatro", "quatro (unfinished)"]),
        ([run(folder="monday"), run(folder="tuesday")], ["quatro [monday]", "quatro [tuesday]"]),
        (
            [
                run(seed=i, output_dir=str(i), train__deadline=i, wandb__group=str(i), checkpoint__keep=i)
                for i in (0, 1)
            ],
            ["quatro"],
        ),
    ],
)
def test_arms_are_named_by_what_differs(runs, names):
    arms = group_seeds(runs)
    assert [arm.name for arm in arms] == names
    assert sum(len(arm.runs) for arm in arms) == len(runs)
