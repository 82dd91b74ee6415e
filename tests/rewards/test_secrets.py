"""Credentials in what users' code raises or returns."""

import traceback

import pytest

from rewards import Grader, RewardMix
from rewards.errors import UserError
from rewards.user_code.secrets import hide_values, redact
from tests.envs.test_episodes import END, call, with_env, with_tool
from trainer.collect.episodes import episode_fields
from trainer.envs import Step

SECRET = "Zq81wPlm40Xc7Rt2"
SERVICE_TOKEN = "onlyinthisfile"


@pytest.mark.parametrize(
    "text",
    [
        "403 for url: https://search.invalid/v1?q=cats&key={}",
        "Max retries exceeded with url: /weather?appid={} (Caused by a timeout)",
        "cannot reach postgres://me:{}@db.invalid/x",
        "headers={{'Authorization': 'Token {}', 'Accept': '*/*'}}",
        "Headers([('x-api-key', '{}')])",
        "X-Goog-Api-Key: {}",
        "Invalid header value b'Bearer {}\\n'",
        "Cookie: a=1; session={}",
        '{{"password": "two {} words"}}',
        "Incorrect API key provided: {}.",
        "client_secret={}",
        "no such user: sk-{}",
    ],
)
def test_what_looks_like_a_credential_is_hidden(text):
    hidden = redact(text.format(SECRET))
    assert SECRET not in hidden and hidden.startswith(text[:7].format() if "{" not in text[:7] else "{")
    assert redact(hidden) == hidden


@pytest.mark.parametrize(
    "text",
    [
        "unexpected token: '+'",
        "no key 'population_2020'",
        "basic arithmetic only",
        "is x=3? y=4",
        "https://a.invalid/b",
    ],
)
def test_ordinary_errors_stay_whole(text):
    assert redact(text) == text


def test_the_values_of_secret_variables_are_hidden_in_any_place(monkeypatch):
    variables = {"MAPS_APIKEY": "plain words/here", "KEY_FILE": "some/long/path", "TOKENIZERS_MODE": "parallel"}
    for name, value in (variables | {"MY_TOKEN": "1"}).items():
        monkeypatch.setenv(name, value)
    text = "1 plain words/here plain%20words%2Fhere some/long/path parallel /page?id=7"
    assert hide_values(text) == "1 [hidden] [hidden] some/long/path parallel /page?id=7"


def fail(*_, **__):
    try:
        raise OSError(f"GET /v1?key={SECRET}")
    except OSError as error:
        raise RuntimeError(f"{'long ' * 55}{error}, as {SERVICE_TOKEN}") from error


def assert_clean(*texts):
    assert "[hidden]" in str(texts) and SECRET[:5] not in str(texts) and SERVICE_TOKEN[:5] not in str(texts)


def test_a_reward_functions_or_verifiers_error_has_no_secret_even_in_its_traceback():
    with pytest.raises(UserError) as caught:
        RewardMix(["f"], given={"f": fail})(prompts=[""], completions=[""], correct=[0], row_names=["a"], columns={})
    assert_clean(traceback.format_exception(caught.value))

    url = f"/v1?key={SECRET}"
    with Grader(verifiers={"v": lambda completion: open(url)}) as grader:
        assert_clean(grader.verify("v", "", {}).exception())


def test_no_secret_from_a_tool_or_environment_reaches_the_model_the_log_or_the_samples(tiny, monkeypatch, caplog):
    monkeypatch.setenv("SEARCH_KEY", SECRET)

    def search(caught: bool) -> str:
        """Search.

        Args:
            caught: Whether to return the error.
        """
        return f"{SECRET} was refused" if caught else fail()

    class Env:
        def reset(self):
            return SECRET

        def step(self, reply):
            return Step(SECRET) if reply else fail()

    tools = with_tool(tiny, search), [call("search", caught=True) + call("search", caught=False) + END, END]
    for stage, script in (tools, (with_env(tiny, Env, "rollout.max_turns=3"), [END, "a" + END, END])):
        (done,) = stage.play(script, tokens=900)
        assert done.episode.turns > 1
        assert_clean(stage.tokenizer.decode([*done.prompt, *done.ids]), episode_fields(done), caplog.text)
