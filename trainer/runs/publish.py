"""Push a finished run's model to the Hub, with a model card that holds its config and results."""

import contextlib
import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from evaluation.metrics.names import number, span
from evaluation.pages.text import by_set, start_note
from rewards.errors import UserError
from trainer.config import Config, is_hub_id
from trainer.system.downloads import asked_wait, one_line, outlast, passing_fault

log = logging.getLogger(__name__)

# The model card is always pushed to CARD, so that a README with the same content is known to be Tether's own.
README, CARD = "README.md", "tether/README.md"


def check_push(config: Config) -> None:
    """Find out before training whether the push will be allowed. Only creating the repository shows that."""
    if config.hub.repo is None or config.command not in ("train", "sft"):
        return
    with hub_errors(f"hub.repo={config.hub.repo}"):
        try:
            _open_repository(config)
        except Exception as error:
            if not (fault := passing_fault(error)):
                raise
            log.warning("hub.repo=%s could not be checked (%s); the push is tried at the end", config.hub.repo, fault)


def _open_repository(config: Config) -> str:
    """Create the repository if need be, and return its full name once it is known to suit the push."""
    from huggingface_hub import HfApi, get_token

    if not get_token():
        raise UserError(f"hub.repo={config.hub.repo} needs a write token; run `hf auth login` or set HF_TOKEN")
    api = HfApi()
    repo = api.create_repo(str(config.hub.repo), private=config.hub.private, exist_ok=True).repo_id
    if "/" not in repo:  # The Hub refused to create it, and so did not name its owner.
        repo = f"{api.whoami()['name']}/{repo}"
    api.auth_check(repo, write=True)
    if config.hub.private and not api.model_info(repo).private:
        raise UserError(f"{repo} exists and is public; set hub.private=false to push there, or name another")
    return repo


def push_model(config: Config, run_folder: Path) -> None:
    """If `hub.repo` is set, push model/, the model card, config.yaml and results.json in one commit."""
    if config.hub.repo is None:
        return
    model = run_folder / "model"
    files: dict[str, Path | bytes] = {
        file.relative_to(model).as_posix(): file for file in sorted(model.rglob("*")) if file.is_file()
    }
    files.pop(README, None)  # peft writes an empty card.
    if not files:
        raise UserError(f"hub.repo: there is no model in {model} to push; finish the run first")
    files |= {f"tether/{name}": run_folder / name for name in ("config.yaml", "results.json")}
    files[CARD] = model_card(config, run_folder).encode()
    with hub_errors(f"the model is saved in {model}, but was not pushed to {config.hub.repo}"):
        repo = outlast(lambda: _commit(_open_repository(config), files), config.hub.repo)
    log.info("Pushed the model to %s", repo)


def _commit(repo: str, files: dict[str, Path | bytes]) -> str:
    """The card becomes the README too, unless a user wrote or edited the one that is there."""
    from huggingface_hub import CommitOperationAdd, HfApi

    api = HfApi()

    def commit(files: dict[str, Path | bytes]) -> str:
        operations = [CommitOperationAdd(name, source) for name, source in files.items()]
        api.create_commit(repo, operations, commit_message="Add the model trained with Tether")
        return repo

    present = {file.path: getattr(file, "blob_id", None) for file in api.get_paths_info(repo, [README, CARD])}
    if README in present and present[README] != present.get(CARD):
        log.info("The README of %s stays as it is, and this model's card is %s", repo, CARD)
        return commit(files)
    try:
        return commit(files | {README: files[CARD]})
    except ValueError as error:
        if "Invalid metadata" not in str(error):
            raise
        log.warning("The Hub refused the model card as a README (%s), so it is pushed as %s", one_line(error), CARD)
        return commit(files)


def model_card(config: Config, run_folder: Path) -> str:
    results = json.loads((run_folder / "results.json").read_text(encoding="utf-8"))
    method = "supervised tuning" if config.command == "sft" else config.method["_target_"].rpartition(".")[2]
    header: dict[str, Any] = {
        "library_name": "peft" if (run_folder / "model" / "adapter_config.json").exists() else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["tether", "sft" if config.command == "sft" else method.lower()],
    }
    if is_hub_id(config.model.name):
        header["base_model"] = config.model.name
    if config.data.path is None and "/" in str(config.data.name) and is_hub_id(str(config.data.name)):
        header["datasets"] = [config.data.name]
    parts = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---",
        f"# {config.hub.repo}",
        f"Trained with Tether for {results['step']} steps of {method}.",
        "## Results",
        _results_table(results),
    ]
    if "measured" in results:
        parts += ["How they were measured:", _fenced(yaml.safe_dump(results["measured"], allow_unicode=True))]
    parts += ["## Config", _fenced((run_folder / "config.yaml").read_text(encoding="utf-8"))]
    return "\n\n".join(parts) + "\n"


@contextlib.contextmanager
def hub_errors(what: str) -> Iterator[None]:
    """Turn a refusal by the Hub, or a failure to reach it, into one line."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, HTTPError

    try:
        yield
    except HfHubHTTPError as error:
        status = error.response.status_code
        remedy = "; check that your token may write there" if status in (401, 403) else ""
        if seconds := asked_wait(error):
            remedy = f"; try again in {seconds} s"
        raise UserError(f"{what}: the Hub answered {status} {error.server_message or ''}".strip() + remedy) from None
    except (HTTPError, ConnectionError) as error:
        raise UserError(f"{what}: cannot reach the Hub ({error}); check the network and try again") from None
    except HFValidationError as error:
        raise UserError(f"{what}: {one_line(error)}") from None


def _results_table(results: dict[str, Any]) -> str:
    def cell(summary: dict[str, Any], key: str) -> str:
        if summary.get(key) is None:
            return ""
        if key in ("truncated", "unanswered"):
            return f"{summary[key]:.1%}"
        text, interval = number(key, summary[key]), summary.get("intervals", {}).get(key)
        return f"{text} ({span(key, interval)})" if interval else text

    keys = [key for key in results if re.fullmatch(r"(Pass|Maj|UCC)@\d+|NLL|Reward|truncated|unanswered", key)]
    if not keys:
        return "The run was not evaluated."
    rows = [f"| {key} | {cell(results.get('baseline') or {}, key)} | {cell(results, key)} |" for key in keys]
    for label, key, after, before in by_set(results):
        rows.append(f"| {key}, {label} | {cell(before or {}, key)} | {cell(after, key)} |")
    if results.get("test"):
        rows.append(f"| NLL on the test split | | {cell(results['test'], 'NLL')} |")
    note = (
        "\n\nPass@k and Maj@k are in percent. In brackets are 95% intervals over problems." if "Pass@1" in keys else ""
    )
    note += f" {start_note(results['best_start'])}" if results.get("best_start") else ""
    return "\n".join(["| | Before | After |", "|---|---|---|", *rows]) + note


def _fenced(text: str) -> str:
    """Return a code block that no backticks in a prompt can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}yaml\n{text.rstrip()}\n{fence}"
