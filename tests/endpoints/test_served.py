"""`command=evaluate` with `endpoint.url`."""

import json
import subprocess
import sys

import pytest

from evaluation.files.runs import load_run
from evaluation.stats.comparison import compare
from rewards.errors import UserError
from tests.parts import arguments, configure, results, run
from trainer.config import check_files

NAME = "org/team/served:8b"  # This is neither a folder nor a Hub id.


@pytest.fixture
def keys(mock, tmp_path):
    rows = [{"problem": f"Say {n} — é", "answer": str(n), "solution": f"\\boxed{{{n}}}"} for n in range(4)]
    (file := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    own = ["eval.samples=2", "eval.max_new_tokens=8", "prompt=chat", "eval.similarity=exact"]
    return ["command=evaluate", "eval=gsm8k", f"eval.path={file}", *own, f"endpoint.url={mock.url}"]


def samples(folder):
    return [json.loads(line) for line in (folder / "eval/step-0/samples.jsonl").read_text().splitlines()]


def test_an_evaluation_resumes(mock, keys, tmp_path):
    answers = {
        "Say 0 — é": "\\boxed{0}",
        "Say 1 — é": {"message": {"content": None, "reasoning": "\\boxed{1}"}, "finish_reason": "length", "tokens": 8},
        "Say 2 — é": {"message": {"content": "\\boxed{2}", "reasoning_content": "\\boxed{5}"}},
        "Say 3 — é": (400, {"error": "no"}),
    }
    mock.answer, folder = lambda body: answers.get(body["text"], "Hi"), tmp_path / "served"
    check_files(configure(NAME, folder, *keys))
    with pytest.raises(UserError, match="status 400"):
        run(NAME, folder, *keys, "endpoint.concurrency=1")
    first, done = mock.requests[1], (folder / "eval/step-0/part-0.jsonl").read_text().count("\n")
    assert [turn["role"] for turn in first["messages"]] == ["system", "user"] and done
    assert [first[name] for name in ("model", "max_tokens", "temperature", "top_p")] == [NAME, 8, 0.6, 0.95]
    assert first["seed"] != mock.requests[2]["seed"]

    answers["Say 3 — é"], mock.model = "\\boxed{4}", "another"
    with pytest.raises(UserError, match=r"differs in the weights of model\.name"):
        run(NAME, folder, *keys)
    mock.model, mock.requests[:] = None, []
    run(NAME, folder, *keys)
    assert len(mock.requests) == 1 + 2 * (4 - done)
    found = [(row["correct"], row["truncated"], row["tokens"]) for row in samples(folder)[::2]]
    assert found == [(True, False, 5), (False, True, 8), (True, False, 5), (False, False, 5)]

    mock.requests.clear()
    run(NAME, folder, *keys)
    assert not mock.requests and (folder / "report.html").exists() and results(folder)["Pass@1"] == 50


@pytest.mark.slow
def test_it_compares_with_a_local_evaluation(mock, keys, tiny, tmp_path):
    folders = run(tiny(), tmp_path / "local", *keys[:-1]), run(NAME, tmp_path / "served", *keys)
    (pair,) = compare(list(map(load_run, folders))).pairs
    assert pair.first.name == "served:8b" and "Pass@1" in pair.differences


@pytest.mark.slow
def test_a_local_evaluation_does_not_go_on_with_a_served_one(mock, keys, tiny, tmp_path):
    run(tiny(), tmp_path / "run", *keys)
    with pytest.raises(UserError, match="endpoint"):
        run(tiny(), tmp_path / "run", *keys[:-1])
    run(tiny(), tmp_path / "local", *keys[:-1])
    with pytest.raises(UserError, match="endpoint"):
        run(tiny(), tmp_path / "local", *keys)


@pytest.mark.slow
def test_text_prompts_and_stop_strings(mock, keys, tmp_path):
    mock.answer = lambda body: {"text": " <answer>1</answer> <answer>2", "finish_reason": "length"}
    shots = ["prompt=few_shot", "prompt.shots=2", "prompt.max_tokens=4", "rollout.stop=['</answer>']"]
    rows = samples(run(NAME, tmp_path / "run", *keys, *shots))
    request = mock.requests[-1]
    assert request["path"] == "/v1/completions" and request["stop"] == ["\nProblem:"]
    assert request["prompt"].count("Problem: ") == 3 and request["prompt"].endswith(" — é\nSolution:")
    assert {(row["completion"], row["answer"], row["truncated"]) for row in rows} == {
        (" <answer>1</answer>", "1", False)
    }


@pytest.mark.slow
def test_rewards_count_the_servers_tokens(mock, keys, tmp_path):
    mock.answer = lambda body: {"message": {"content": "A text of many more bytes than tokens"}, "tokens": 7}
    rewards = ["eval.verifier=none", "reward.functions=[rewards.overlong]", "reward.args.overlong.share=0.5"]
    assert results(run(NAME, tmp_path / "run", *keys, *rewards))["Reward"] == -0.75
    with pytest.raises(UserError, match=r"7 tokens for a limit of 4.*limit_field"):
        run(NAME, tmp_path / "short", *keys, "eval.max_new_tokens=4")


@pytest.mark.slow
def test_two_ranks_share_the_problems_and_the_concurrency(mock, keys, tmp_path):
    mock.answer = lambda body: f"{body.get('seed')} \\boxed{{1}}"
    one = run(NAME, tmp_path / "one", *keys, "endpoint.concurrency=2")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "trainer"]
    subprocess.run([*command, *arguments(NAME, tmp_path / "two", *keys, "endpoint.concurrency=2")], check=True)
    assert samples(one) == samples(tmp_path / "two") and mock.peak <= 2


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "override", ["command=train", "rollout.tools=[a.b]", "teacher.name=a/b", "adapter=qlora", "rollout.sampler=vllm"]
)
def test_what_needs_the_weights_is_refused(keys, override):
    with pytest.raises(UserError, match=r"endpoint\.url"):
        configure(NAME, "unused", *keys, override)
