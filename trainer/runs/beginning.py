"""What is settled about the model when a run begins, and then holds each time that the run resumes."""

import logging
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from evaluation.stats.contest import RECORD
from rewards.errors import UserError
from trainer.model import ModelInfo
from trainer.model.adapters import why_idle
from trainer.model.files import ADAPTER_CONFIG, Source, fetch_weights
from trainer.model.origin import find_run
from trainer.model.templates import PromptRules
from trainer.runs.folder import begun_record
from trainer.system.ranks import Ranks

log = logging.getLogger(__name__)


def settle_model(info: ModelInfo, output_dir: str | None, ranks: Ranks) -> None:
    """Check the model of a new run, and give the tokenizer the rules by which the run's prompts are made."""
    info.tokenizer.prompt_rules = ranks.on_main(lambda: _settle(info, Path(output_dir) if output_dir else None))


def _settle(info: ModelInfo, folder: Path | None) -> PromptRules:
    begun = ((run, record) for run in _runs_with_the_same_prompts(folder) if (record := begun_record(run)))
    run, record = next(begun, (None, None))
    if record and "prompts" in record["run"]:
        return PromptRules(**record["run"]["prompts"])
    if run is None:
        refuse_idle_adapter(info.sources[-1])
    # A run that recorded no rules could resume only on its first day, so it last wrote its record on that day.
    time = datetime.fromtimestamp((run / "config.yaml").stat().st_mtime) if run else datetime.now()
    dated = "strftime_now" in str(info.tokenizer.chat_template)
    return PromptRules(time.isoformat(timespec="seconds") if dated else None, revised=run is None)


def _runs_with_the_same_prompts(folder: Path | None) -> Iterator[Path]:
    """The run itself, and then the other runs of its contest, which may last for days."""
    if folder:
        yield folder
        for contest in folder.parents:
            if (contest / RECORD).is_file():
                yield from (file.parent for file in contest.glob("*/**/config.yaml"))


def refuse_idle_adapter(source: Source) -> None:
    """Refuse a model that seems to hold an adapter, and yet would behave as the adapter's base does."""
    folder, where = source.folder, f"model.name={source.name}"
    if (folder / ADAPTER_CONFIG).is_file():
        fetch_weights(source)
        if (reason := why_idle(folder)) and not find_run(folder):
            raise UserError(f"{where} is an adapter without effect: {reason}")
        if reason:  # A run whose gradients were all zero rightly exports such an adapter.
            log.warning("%s is the model that its run began with, since that run left its adapter at zero", source.name)
    elif not source.run and not find_run(folder):
        # verl leaves its adapter unmerged in lora_adapter/. A Trainer's checkpoint-N/ is only an earlier state.
        inside = [file.parent for file in sorted(folder.glob("*/adapter_model.*"))]
        if places := [place for place in inside if not place.name.startswith("checkpoint-")]:
            raise UserError(
                f"{where} holds an adapter in {places[0].name}/, which would not be applied; name {places[0]} to apply "
                "it, or move it out of the folder if the weights already include it"
            )
        if any(folder.glob("adapter_model.*")):
            raise UserError(f"{where} holds an adapter's weights but no {ADAPTER_CONFIG}; restore it, or remove them")
