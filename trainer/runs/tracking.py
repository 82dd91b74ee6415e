"""What all trackers share, and wandb's. metrics.jsonl is the record, so nothing here may hold up training."""

import importlib.util
import logging
import os
import queue
import secrets
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rewards.errors import UserError
from rewards.user_code.secrets import redact
from trainer.config import CHOICES, Config

log = logging.getLogger(__name__)

MODES = CHOICES["wandb.mode"]
PATIENCE = 15.0  # A run waits this many seconds for the server when it opens, and again when it closes.
PASSED_ON = ("WANDB_API_KEY", "WANDB_MODE", "WANDB_PROJECT", "WANDB_ENTITY", "WANDB_TAGS", "WANDB_BASE_URL")
MAX_TAG = 64  # wandb refuses a tag with more characters.


class Tracker:
    """One run of a tracking library. A thread makes every call to the library, because any can wait on the network."""

    name: str
    advice = "metrics.jsonl has every step"

    def __init__(self, config: Config, record: dict[str, Any], folder: Path) -> None:
        self._config, self._record, self._folder = config, record, Path(folder).resolve()
        self._calls: queue.SimpleQueue[Callable[[Any], object] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._failed = self._warned = False

    def resume(self, step: int, earlier: Sequence[dict[str, Any]]) -> None:
        """Hear that the run goes on after `step`, with the rows that it has logged up to there."""

    def log(self, row: dict[str, Any]) -> None:
        """Log a row of training or evaluation metrics, against its "step"."""
        raise NotImplementedError

    def update_record(self) -> None:
        """Send the run's record again, after it has changed."""

    def samples(self, step: int, rows: list[dict[str, Any]]) -> None:
        """Log rows as the table "samples"."""

    def close(self, failed: bool = False) -> None:
        """Finish the run, in bounded time whatever the server does."""
        if self._thread is None:
            return
        self._failed = failed
        self._calls.put(None)
        self._thread.join(2 * PATIENCE + 10)
        if self._thread.is_alive():
            self._warn("it did not finish in time")
        self._thread = None

    def _start(self, connect: Callable[[], Any]) -> None:
        """`connect` gives the library's run, which every call then gets, or None if it has failed."""

        def serve() -> None:
            if (run := connect()) is not None:
                while call := self._calls.get():
                    self._attempt(call, run)
                self._attempt(self._finish, run)

        self._thread = threading.Thread(target=serve, name=self.name, daemon=True)
        self._thread.start()

    def _send(self, call: Callable[[Any], object]) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._calls.put(call)

    def _finish(self, run: Any) -> None:
        run.finish()

    def _attempt(self, call: Callable[[Any], Any], argument: Any) -> Any:
        try:
            return call(argument)
        except Exception as error:
            self._warn(" ".join(redact(str(error)).split()) or type(error).__name__)
            return None

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            log.warning("%s failed (%s). Training is not affected; %s", self.name, reason, self.advice)


class WandbTracker(Tracker):
    name = "wandb"

    def __init__(self, config: Config, record: dict[str, Any], folder: Path) -> None:
        super().__init__(config, record, folder)
        self.advice = f"`wandb sync` can upload what is kept in {self._folder / 'wandb'}"
        self._upload: threading.Thread | None = None
        mode = choose_mode(config)
        if mode != "disabled":
            import wandb  # This is imported here, so that the thread does not race the trainer's own imports.

            self._wandb: Any = wandb
            self._tags = _tags(config, record)
            self._start(lambda: self._connect(mode))

    def log(self, row: dict[str, Any]) -> None:
        values = {key: value for key, value in row.items() if value is not None}
        if "stage" in values:
            self._send(lambda run: _add_tags(run, [f"stage:{values['stage']}"]))
        self._send(lambda run: run.log(values))

    def update_record(self) -> None:
        self._send(lambda run: run.config.update(self._record, allow_val_change=True))

    def samples(self, step: int, rows: list[dict[str, Any]]) -> None:
        columns = list(dict.fromkeys(key for row in rows for key in row))
        data = [[row.get(column) for column in columns] for row in rows]

        def log_table(run: Any) -> None:
            run.log({"step": step, "samples": self._wandb.Table(columns=columns, data=data, allow_mixed_types=True)})

        def upload(run: Any) -> None:
            # Unlike metrics, a table waits for the server, and in an outage would hold up every row behind it.
            if self._upload is None or not self._upload.is_alive():
                self._upload = threading.Thread(target=self._attempt, args=(log_table, run), daemon=True)
                self._upload.start()
                self._upload.join(PATIENCE)
            if self._upload.is_alive():
                self._warn("no answer from the server; tables of samples are skipped until there is one")

        if rows:
            self._send(upload)

    def _connect(self, mode: str | None) -> Any:
        run = self._attempt(self._open, mode)
        if run is None and mode != "offline" and self._thread is not None:
            run = self._attempt(self._open, "offline")
        return run

    def _finish(self, run: Any) -> None:
        run.finish(int(self._failed))

    def _open(self, mode: str | None) -> Any:
        # wandb is silenced because it would print a line for every retry of an outage.
        settings = self._wandb.Settings(
            init_timeout=PATIENCE, finish_timeout=PATIENCE, finish_timeout_raises=True, console="off", silent=True
        )
        run = self._wandb.init(
            mode=mode,
            dir=self._folder,
            project=self._config.wandb.project or os.environ.get("WANDB_PROJECT") or "tether",
            group=self._config.wandb.group,
            name=self._folder.name,
            job_type=self._config.command,
            config=self._record,
            allow_val_change=True,  # A resumed run may have more steps.
            id=secrets.token_hex(8) if mode == "offline" else _online_id(self._folder),
            resume=None if mode == "offline" else "allow",
            reinit="finish_previous",
            settings=settings,
        )
        # wandb drops rows whose own step does not rise, while our step goes back to the checkpoint on a resume.
        run.define_metric("*", step_metric="step")
        _add_tags(run, self._tags)
        log.info("wandb: %s", f"offline, in {self._folder / 'wandb'}" if run.offline else run.url or "disabled")
        return run


def choose_mode(config: Config) -> str | None:
    """Return wandb's mode. None leaves it to wandb, which is online unless its own settings say otherwise."""
    source, mode = "wandb.mode", config.wandb.mode
    if not mode:
        source, mode = "WANDB_MODE", os.environ.get("WANDB_MODE")
    if mode and mode not in MODES:
        raise UserError(f"{source}={mode} is not a mode; choose from {', '.join(MODES)}")
    if mode == "disabled":
        return mode
    installed = importlib.util.find_spec("wandb") is not None
    if not mode:
        return None if installed and _credentials() else "disabled"
    if not installed:
        raise UserError(f"{source}={mode} needs wandb; run `pip install wandb`, or set wandb.mode=disabled")
    if mode == "online" and not _credentials():
        log.warning("%s=online, but there is no login, so wandb runs offline; run `wandb login`", source)
        return "offline"
    return mode


def _credentials() -> Any:
    """Ask wandb for its login, or None. Unlike `wandb.login`, this prints nothing and leaves its settings alone."""
    import wandb
    from wandb.sdk.lib.wbauth import authenticate_session

    try:
        host = wandb.sdk.wandb_setup.singleton().settings.base_url
        return authenticate_session(host=host, source="Tether", prompt=False, update_session=False)
    except (wandb.Error, ValueError) as error:
        log.warning("wandb's login cannot be used (%s); run `wandb login --relogin`", " ".join(str(error).split()))
        return None


def wandb_variables() -> dict[str, str]:
    """Return the environment variables that give another machine this one's wandb login and settings."""
    variables = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    if importlib.util.find_spec("wandb") and (key := getattr(_credentials(), "api_key", None)):
        import wandb

        # A key must travel with its server's address, which may stand in one of wandb's files.
        own, usual = wandb.sdk.wandb_setup.singleton().settings, wandb.Settings()
        changed = [name for name in ("base_url", "entity", "mode") if getattr(own, name) != getattr(usual, name)]
        variables = {f"WANDB_{name.upper()}": getattr(own, name) for name in changed} | variables
        variables["WANDB_API_KEY"] = key
    if variables.get("WANDB_MODE") in ("offline", "disabled"):
        variables.pop("WANDB_API_KEY", None)
    return variables


def _online_id(folder: Path) -> str:
    """Return the id of the folder's run on the server. Offline runs take fresh ids, because they cannot be resumed."""
    path = folder / "wandb" / "run-id"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(secrets.token_hex(8))
    return path.read_text().strip()


def _tags(config: Config, record: dict[str, Any]) -> list[str]:
    kl = "adaptive" if config.kl.target is not None else "fixed" if config.kl.beta else "none"
    tags = {
        "method": record["run"]["method"] if config.command in ("train", "diagnose") else config.command,
        "model": Path(config.model.name).name,
        "precision": record["run"]["hardware"]["precision"],
        "seed": config.seed,
        "kl": kl,
    }
    return [f"{name}:{value}"[:MAX_TAG] for name, value in tags.items()]


def _add_tags(run: Any, tags: list[str]) -> None:
    """Add to the tags, so that WANDB_TAGS and those of a resumed run's earlier stages stay."""
    present = tuple(run.tags or ())
    if new := tuple(tag for tag in tags if tag not in present):
        run.tags = present + new
