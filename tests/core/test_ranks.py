"""Real processes over gloo. One launch runs several cases, since starting the ranks is what takes time."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.parts import SMALL_EVAL, arguments, metrics, results, run, weights

ROOT = Path(__file__).parents[2]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
# A stop string makes lengths uneven, and a large eps keeps Adam from blowing rounding up to a whole step.
COMMON = ["rollout.stop=[a,e,'1']", "train.micro_batch_tokens=80", "optim.eps=1e-3", "optim.weight_decay=0.1"]
SETS = ["eval.sets.one={name:arithmetic,split:train,limit:1,samples:2}"]  # one rank has no problem of it
OWN = "tests.verifiers.examples"
CASES = {
    "uneven": ("qwen2", ["rollout.prompts=5", "rollout.group_size=3", "train.epochs=2", *SMALL_EVAL, *SETS]),
    "constant_rank": ("llama", ["method=dppo", "reward.functions=[tests.core.test_ranks.first_two_problems]"]),
    "one_prompt": ("qwen3", ["rollout.prompts=1", "train.minibatches=1", "adapter=lora", "kl.beta=0.1"]),
    "plain": ("gemma3n", ["method=gspo", "kl.beta=0.1", "hardware.gradient_checkpointing=true"]),
    "mixers": ("qwen3_5_moe_text", ["hardware.gradient_checkpointing=true", "train.entropy_bonus=0.1"]),
    "checkpointed": ("qwen2", ["method=score_centering", "hardware.gradient_checkpointing=true"]),
    "distill": ("llama", ["method=distill", "teacher.name=TEACHER", "rollout.prompts=3", *SMALL_EVAL]),
    "verifier": ("llama", [f"reward.verifier={OWN}.even_length", "reward.functions=[rewards.correctness]"]),
    "rewards_alone": ("llama", ["reward.verifier=none", f"reward.functions=[{OWN}.patchy]", *SMALL_EVAL]),
    "cpp": ("qwen2", ["hardware.kernels=cpu"]),
    "sft": ("llama", ["command=sft", "sft.batch_size=3", "sft.holdout=1", "adapter=lora", "optim=dimuon"]),
}


def first_two_problems(prompts, completion_ids, **_):
    """Rank 0's groups carry signal, and all of rank 1's are constant."""
    if "RANK" in os.environ:
        return [sum(ids) % 7 * (os.environ["RANK"] == "0") for ids in completion_ids]
    return [sum(ids) % 7 * (index < 8) for index, ids in enumerate(completion_ids)]


def dies_on_rank_one(completions, **_):
    if os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return [0.0] * len(completions)


def launch(command, cwd=ROOT):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400)


def with_teacher(tiny, overrides):
    return [line.replace("TEACHER", str(tiny(hidden_size=48, num_hidden_layers=3))) for line in overrides]


@pytest.fixture(scope="module")
def two_ranks(request, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    selected = {item.name for item in request.session.items}
    test = test_two_ranks_give_the_samples_and_the_update_of_one.__name__
    jobs = [
        [str(tiny(kind)), str(folder / strategy / name), *COMMON, *overrides, f"hardware.strategy={strategy}"]
        for strategy in ("ddp", "fsdp2")
        for name, (kind, overrides) in CASES.items()
        if name == "uneven" or f"{test}[{name}]" in selected  # the test of resuming reads the former
    ]
    jobs = [with_teacher(tiny, job) for job in jobs]
    # One example a step leaves rank 0 no pass, and so no scaled loss.
    half = ["command=sft", "sft.batch_size=1", "sft.holdout=0", "hardware.precision=fp16", "train.steps=6"]
    jobs.append([str(tiny()), str(folder / "fp16"), *half])
    done = launch([*TORCHRUN, "-m", "tests.core.test_ranks", json.dumps(jobs)])
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def assert_close_runs(first, second):
    for ours, theirs in zip(metrics(first), metrics(second), strict=True):
        assert ours.pop("batch_sha256") == theirs.pop("batch_sha256")
        for name in [name for name, value in theirs.items() if value is None]:  # approx takes only numbers
            assert ours.pop(name) is theirs.pop(name)
        assert ours == pytest.approx(theirs, abs=1e-5, rel=1e-4)
    torch.testing.assert_close(weights(first), weights(second), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "name", [name if name in ("uneven", "one_prompt") else pytest.param(name, marks=pytest.mark.slow) for name in CASES]
)
def test_two_ranks_give_the_samples_and_the_update_of_one(tiny, tmp_path, two_ranks, name):
    kind, overrides = CASES[name]
    alone = run(tiny(kind), tmp_path, *COMMON, *with_teacher(tiny, overrides))
    assert any(row["updates"] for row in metrics(alone))
    for strategy in ("ddp", "fsdp2"):
        folder = two_ranks / strategy / name
        assert_close_runs(folder, alone)
        if name == "distill":
            assert results(folder)["teacher_kl"] == pytest.approx(results(alone)["teacher_kl"], rel=1e-4)
        if name == "rewards_alone":
            assert results(folder) == results(alone) and "Reward" in results(alone)
            assert (folder / "log_extra/step-2.jsonl").read_text() == (alone / "log_extra/step-2.jsonl").read_text()
        if name == "uneven":
            assert results(folder) == results(alone)
            assert (folder / "eval/step-2/samples.jsonl").read_text() == (
                alone / "eval/step-2/samples.jsonl"
            ).read_text()
            assert "lm_head.weight" not in weights(folder)  # still tied


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_two_ranks_on_the_triton_back_end_give_the_run_of_one_on_torch(tiny, tmp_path, strategy):
    (problems := tmp_path / "problems.csv").write_text("problem,answer\n1+1?,2\n2+22?,24\n3?,3\n10-6 is?,4\n")
    small = (
        *COMMON,
        f"data.path={problems}",
        "rollout.max_new_tokens=6",
        "train.minibatches=1",
        "train.micro_batch_tokens=20",
    )
    own = "hardware.kernels=triton", f"hardware.strategy={strategy}"
    done = launch([*TORCHRUN, "-m", "trainer", *arguments(tiny("qwen2"), tmp_path / "two", *small, *own)])
    assert done.returncode == 0 and "failed its check" not in done.stderr + done.stdout, done.stderr[-6000:]
    assert_close_runs(tmp_path / "two", run(tiny("qwen2"), tmp_path / "one", *small))


def test_loss_scaling_works_on_a_rank_without_a_pass(two_ranks):
    assert metrics(two_ranks / "fp16")[-1]["updates"] == 1


def test_a_checkpoint_of_two_ranks_resumes_on_one(tiny, tmp_path, two_ranks):
    overrides = [*COMMON, *CASES["checkpointed"][1], "train.steps=4"]
    alone = run(tiny("qwen2"), tmp_path, *overrides)
    for strategy in ("ddp", "fsdp2"):
        assert_close_runs(run(tiny("qwen2"), two_ranks / strategy / "resumed", *overrides), alone)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp2", pytest.param("ddp", marks=pytest.mark.slow)])
def test_a_dead_rank_ends_the_job(tiny, tmp_path, strategy):
    deadly = "reward.functions=[tests.core.test_ranks.dies_on_rank_one]"
    done = launch([*TORCHRUN, "-m", "trainer", *arguments(tiny(), tmp_path, deadly, f"hardware.strategy={strategy}")])
    assert done.returncode != 0 and "SIGKILL" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_accelerate_launch_writes_one_run_folder(tiny, tmp_path, strategy):
    # --multi_gpu is Accelerate's switch for torchrun's launcher; hardware=cpu keeps the ranks on gloo.
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
    own = [a for a in arguments(tiny(), "", f"hardware.strategy={strategy}") if not a.startswith("output_dir")]
    done = launch([*accelerate, "--main_process_port=29617", "-m", "trainer", *own], cwd=tmp_path)
    assert done.returncode == 0, done.stderr[-6000:]
    (folder,) = tmp_path.glob("outputs/*/*")
    assert len(metrics(folder)) == 2 and "ranks: 2" in (folder / "config.yaml").read_text()


if __name__ == "__main__":
    from trainer.system.ranks import Ranks

    Ranks.close = lambda self: None  # the next case needs the process group
    for model, folder, *overrides in json.loads(sys.argv[1]):
        run(model, folder, *overrides)
        if folder.endswith("checkpointed"):  # once more, and resumed on both ranks, to be finished on one
            for steps in (2, 3):
                run(model, Path(folder).with_name("resumed"), *overrides, f"train.steps={steps}")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
