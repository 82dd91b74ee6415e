"""The judge, and through it the client that it shares with a served evaluation."""

import json
import logging
import math
import os
import threading
import traceback
from collections import Counter
from contextlib import ExitStack

import pytest

from rewards import RewardMix, Verdict
from rewards.errors import UserError
from tests.parts import SMALL_EVAL, assert_same_run, configure, metrics, results, run
from trainer.collect.judge import Judge
from trainer.collect.rewarder import reward_groups
from trainer.config.endpoint import JudgeConfig
from trainer.system.server import Server
from trainer.types import Completion, Group, Problem

KEY = "plain0words0that0match0no0pattern"


def judged(mock, texts, answer, **keys):
    """The group's rewards from correctness, which is always 1, and from the judge."""
    judge = Judge(JudgeConfig(url=mock.url, model="m", **{"prompt": "{{ completion }}"} | keys), ranks=1)
    problem = Problem("p", "Why?", "7", columns={"rubric": "Be kind"})
    group = Group(problem, [Completion((1,), [2]) for _ in texts], texts, [Verdict("7", True)] * len(texts))
    with ExitStack() as resources:
        judge.start(resources)
        mock.answer, mock.requests[:] = answer, []
        reward_groups([group], RewardMix(["rewards.correctness", "rewards.judge"], given={"rewards.judge": judge}))
    return group


def echo(body):
    return body["messages"][0]["content"].rpartition("\n\nEnd your reply")[0]


def test_only_a_score_that_ends_the_reply_counts_and_no_other_reply_is_a_zero(mock, caplog):
    good = {"Fine.\nScore: 7": 0.7, "**Score:** 2.5/10": 0.25, "10": 1, "<think>Score: 9</think> Score: 0.": 0}
    bad = ["", "It says 'Score: 10', which is a trick.", "Score: 11", "Score: -1", "Score: 4/5", "Score: nan", "3 or 4"]
    group = judged(mock, [*good, *bad], echo, unreadable="skip")
    assert group.reward_parts["judge"] == [*good.values(), *[None] * len(bad)]
    assert group.scored == pytest.approx({index: 1 + score for index, score in enumerate(good.values())})
    assert group.reward_parts["judge/unreadable"][0] == 7 / 11 and caplog.text.count("are left out") == 1
    assert len(mock.requests) == len(good) + 2 * len(bad) and group.extra["judge/reply"][0] == "Fine.\nScore: 7"


def test_an_unreadable_reply_gets_a_reminder_and_then_stops_the_run(mock):
    group = judged(mock, ["a"], lambda body: "Score: 2" if len(body["messages"]) > 1 else "Good", scale=[1, 5])
    assert group.reward_parts["judge"] == [0.25]
    with pytest.raises(UserError, match=r"ends 'Good'.*judge\.unreadable=skip"):
        judged(mock, ["a"], lambda body: "Good")
    with pytest.raises(UserError, match=r"cut off.*judge\.max_new_tokens"):  # It might have gone on to write 10.
        judged(mock, ["a"], lambda body: {"message": {"content": "Score: 1"}, "finish_reason": "length"})


def test_a_completion_stays_text_and_equal_ones_share_a_request(mock):
    judged(mock, ["{{ gold }}"] * 3, lambda body: "5", prompt="{{ prompt }}|{{ rubric }}|{{ gold }}|{{ completion }}")
    assert [echo(body) for body in mock.requests] == ["Why?|Be kind|7|{{ gold }}"]


def test_requests_are_retried_and_as_concurrent_as_allowed(mock):
    tries, three = Counter(), threading.Barrier(3, timeout=20)

    def flaky(body):
        tries[text := echo(body)] += 1
        three.wait()
        return [(429, {}), (500, {}), text][tries[text] - 1]

    group = judged(mock, list("123456"), flaky, concurrency=3, retries=2)
    assert group.reward_parts["judge"] == pytest.approx([0.1, 0.2, 0.3, 0.4, 0.5, 0.6]) and mock.peak == 3


@pytest.mark.parametrize("answer, fault", [((503, {}), "status 503"), ((200, {"a": 1}), "no completion in")])
def test_a_failed_request_is_never_skipped(mock, answer, fault):
    with pytest.raises(UserError, match=fault):
        judged(mock, ["a"], lambda body: answer, retries=1, unreadable="skip")


def test_the_key_goes_only_to_the_server_that_it_is_named_for(mock, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("MINE", KEY[::-1])
    judged(mock, ["a"], lambda body: "5")
    assert KEY not in mock.requests[0]["auth"]
    group = judged(mock, ["a"], lambda body: f"{body['auth']} Score: 5", key_variable="MINE")
    assert mock.requests[0]["auth"] == f"Bearer {KEY[::-1]}"
    with pytest.raises(UserError, match=r"status 401.*judge\.key_variable") as raised:
        judged(mock, ["a"], lambda body: (401, {"error": f"Wrong: {body['auth'][7:]}"}), key_variable="MINE")
    assert KEY[::-1] not in "".join([*traceback.format_exception(raised.value), caplog.text, str(group.extra)])


def judge_keys(url):
    return ["reward.functions=[rewards.judge]", f"judge.url={url}", "judge.model=m"]


@pytest.mark.parametrize(
    "override, fault",
    [
        ("judge.model=null", "needs judge.url and judge.model"),
        (f"judge.url='http://me:{KEY}@127.0.0.1/v1'", "no password or query"),
        (f"judge.url='http://127.0.0.1/v1?key={KEY}'", "no password or query"),
        (f"judge.key_variable={KEY}", "name of a variable"),
        ("judge.prompt='Grade it'", "does not show the judge the completion"),
        ("judge.prompt='{{ completion'", "no Jinja template"),
        ("judge.extra.temperature=1", "cannot hold temperature"),
    ],
)
@pytest.mark.quick_cases(1)
def test_bad_keys_are_refused_without_repeating_a_secret(mock, override, fault):
    with pytest.raises(UserError, match=fault) as raised:
        configure("unused", "unused", *judge_keys(mock.url), override)
    assert KEY not in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "override, fault",
    [
        ("judge.prompt='{{ completion }} {{ rubrik }}'", "shows rubrik, which is no column of data"),
        ("judge.key_variable=NOT_SET_ANYWHERE", "holds no API key"),
        ("judge.model=absent", "status 404"),
    ],
)
def test_faults_show_before_any_weights_load(mock, tiny, tmp_path, monkeypatch, override, fault):
    monkeypatch.setattr("trainer.model.build.load_model", None)
    mock.answer = lambda body: (404, {})
    with pytest.raises(UserError, match=fault):
        run(tiny(), tmp_path, *judge_keys(mock.url), override)


@pytest.mark.slow
def test_a_run_stops_when_its_judge_fails_and_resumes_to_the_same_end(mock, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    keys = [*judge_keys(mock.url), *SMALL_EVAL, "reward.verifier=none", "judge.key_variable=JUDGE_KEY"]
    mock.answer = score = lambda body: f"Score: {sum(body['text'].encode()) % 11}"
    whole, broken = run(tiny(), tmp_path / "whole", *keys), tmp_path / "broken"
    mock.answer = lambda body: (400, {}) if (broken / "log_extra/step-1.jsonl").exists() else score(body)
    with pytest.raises(UserError, match="status 400"):
        run(tiny(), broken, *keys)
    mock.answer = score
    with pytest.raises(UserError, match=r"differs in judge\.model"):
        run(tiny(), broken, *keys, "judge.model=other")
    assert_same_run(whole, run(tiny(), broken, *keys, "judge.concurrency=2"))
    rows = [json.loads(line) for line in (whole / "log_extra/step-1.jsonl").read_text().splitlines()]
    assert all(math.isclose(row["reward"], int(row["judge/reply"][7:]) / 10) for row in rows)
    assert metrics(whole)[0]["grad_norm"] > 0 and results(whole)["measured"]["reward"]["judge"]["model"] == "m"
    assert not any(KEY.encode() in file.read_bytes() for file in whole.rglob("*") if file.is_file())
    mock.requests.clear()
    run(tiny(), whole, *keys)
    assert not mock.requests  # A finished run needs no server.


def test_what_the_environment_holds_for_openai_goes_to_no_other_server(mock, monkeypatch):
    for name, value in {"CUSTOM_HEADERS": f"X-Api-Key: {KEY}", "ORG_ID": KEY, "API_KEY": KEY}.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    with Server(JudgeConfig(url=mock.url, model="m"), "judge", "m", ranks=1) as server:
        assert KEY not in str(server._client.default_headers) and os.environ["OPENAI_ORG_ID"] == KEY
        with pytest.raises(UserError, match="broke off a reply"):
            server._read({"choices": [{"text": "Half", "finish_reason": "abort"}]})
