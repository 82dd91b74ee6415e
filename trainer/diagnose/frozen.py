"""A frozen batch is a rollout that is kept, with its rewards and hashes, so that any method can replay it."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from evaluation.files.writing import write_json
from rewards import Verdict
from rewards.errors import UserError
from trainer.config import Config
from trainer.learn.batching import batch_sha256
from trainer.methods.protocol import Method, check_draws
from trainer.model import ModelInfo
from trainer.types import Completion, Group, Problem

FORMAT_VERSION = 1
SUPPORT = 128  # This many of the sampler's top ids are saved, which is enough for every built-in method.
TENSORS = ("sampler_logp", "support_ids", "support_logp")


@dataclass(frozen=True)
class FrozenBatch:
    groups: list[Group]
    drawn: dict[str, Any]  # This names the model, the tokenizer and the sampling settings that drew the batch.
    hashes: list[str]  # Each completion had this hash when it was frozen.

    @property
    def completions(self) -> list[Completion]:
        return [completion for group in self.groups for completion in group.completions]

    @property
    def sha256(self) -> str:
        return json_sha256(self.hashes)

    def sha256_of(self, completions: Sequence[Completion]) -> str:
        known = dict(zip(self.completions, self.hashes, strict=True))
        return json_sha256([known[completion] for completion in completions])

    def changed(self) -> list[int]:
        """Return the numbers of the completions that no longer have their hash."""
        pairs = zip(_hashes(self.groups), self.hashes, strict=True)
        return [number for number, (now, then) in enumerate(pairs) if now != then]


def freeze(groups: list[Group], config: Config, info: ModelInfo, max_new_tokens: int) -> FrozenBatch:
    drawn = {
        "model": config.model.name,
        "tokenizer_sha256": _tokenizer_sha256(info),
        "temperature": config.rollout.temperature,
        "top_p": config.rollout.top_p,
        "top_k": config.rollout.top_k,
        "max_new_tokens": max_new_tokens,
    }
    return FrozenBatch(groups, drawn, _hashes(groups))


def save_batch(batch: FrozenBatch, folder: Path) -> None:
    completions = batch.completions
    arrays: dict[str, Any] = {
        "prompt_lengths": [len(group.completions[0].prompt) for group in batch.groups],
        "prompts": [token for group in batch.groups for token in group.completions[0].prompt],
        "lengths": [len(completion.ids) for completion in completions],
        "tokens": [token for completion in completions for token in completion.ids],
        "truncated": [completion.truncated for completion in completions],
        "rewards": [group.rewards for group in batch.groups],
        **{name: torch.cat([getattr(completion, name) for completion in completions]).numpy() for name in TENSORS},
    }
    arrays["support_ids"] = arrays["support_ids"].astype(np.int32)
    if all(completion.token_entropies is not None for completion in completions):
        arrays["entropies"] = np.concatenate([completion.token_entropies for completion in completions])  # type: ignore
    record = {
        "format_version": FORMAT_VERSION,
        "sha256": batch.sha256,
        "batch_sha256": batch_sha256(completions),
        "drawn": batch.drawn,
        "completion_sha256": batch.hashes,
        "groups": [
            {
                "problem": {"id": group.problem.id, "text": group.problem.text, "gold": group.problem.gold},
                "texts": group.texts,
                "verdicts": [asdict(verdict) for verdict in group.verdicts],
            }
            for group in batch.groups
        ],
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_arrays(folder / "batch.npz", arrays)
    write_json(folder / "batch.json", {**record, "record_sha256": json_sha256(record)})


def load_batch(folder: Path) -> FrozenBatch:
    where, remedy = f"diagnose.batch={folder}", "restore it, or sample a new one with diagnose.batch=null"
    if missing := [name for name in ("batch.json", "batch.npz") if not (folder / name).is_file()]:
        raise UserError(f"{where} holds no {missing[0]}; name the folder of an earlier diagnosis")
    try:
        record = json.loads((folder / "batch.json").read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise UserError(f"{where} has format version {record['format_version']}; upgrade Tether to read it")
        if record.pop("record_sha256") != json_sha256(record):
            raise UserError(f"{where}: batch.json fails its checksum; {remedy}")
        with (folder / "batch.npz").open("rb") as file:
            batch = FrozenBatch(_groups(record, dict(np.load(file))), record["drawn"], record["completion_sha256"])
        changed = batch.changed()
    except (OSError, ValueError, LookupError, TypeError, RuntimeError, EOFError, BadZipFile) as error:
        raise UserError(f"{where} is damaged ({type(error).__name__}: {error}); {remedy}") from error
    if changed:
        raise UserError(f"{where}: completion {changed[0]} in batch.npz fails its sha256; {remedy}")
    return batch


def check_replay(batch: FrozenBatch, config: Config, info: ModelInfo, method: Method) -> None:
    """Refuse a config under which the saved ids or sampler probabilities would mean something else."""
    drawn, completions, minibatches = batch.drawn, batch.completions, config.train.minibatches
    where, vocabulary, positions = "diagnose.batch", info.config.vocab_size, info.max_positions
    support = torch.cat([getattr(completion, TENSORS[1]) for completion in completions])
    longest = max(len(completion.prompt) + len(completion.ids) for completion in completions)
    if drawn["tokenizer_sha256"] != _tokenizer_sha256(info) or support.max() >= vocabulary:
        raise UserError(
            f"{where} was sampled by {drawn['model']}, whose tokenizer or vocabulary differs from that of "
            f"model.name={config.model.name}; use a model that shares it, or sample a new batch"
        )
    if positions is not None and longest > positions:
        raise UserError(f"{where} holds {longest} tokens in a row, but model.name has {positions} positions")
    if drawn["temperature"] != config.rollout.temperature:
        raise UserError(f"{where} was sampled at another temperature; set rollout.temperature={drawn['temperature']}")
    if min(method.support_size, vocabulary) > support.shape[1]:
        raise UserError(
            f"method.support_size={method.support_size}, but {where} kept the sampler's top {support.shape[1]}; "
            "lower it, or sample a new batch under this method"
        )
    top_p, top_k = drawn["top_p"], drawn["top_k"]
    check_draws(method, top_p, top_k, f"{where} was sampled with {top_p=} {top_k=}, so sample a new batch")
    if (minibatches or 1) > len(batch.groups):
        raise UserError(
            f"train.minibatches={minibatches} is more than the {len(batch.groups)} groups of {where}; lower it"
        )


def save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}")  # The draft is renamed when whole, so a kill leaves no half of a file.
    np.savez(draft, format_version=FORMAT_VERSION, **arrays)
    draft.replace(path)


def json_sha256(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _tokenizer_sha256(info: ModelInfo) -> str:
    return json_sha256(info.tokenizer.get_vocab())


def _hashes(groups: Sequence[Group]) -> list[str]:
    """Unlike `batch_sha256`, these hashes cover the floats too: the reward, and all that the sampler reported."""
    hashes = []
    for group in groups:
        for completion, reward in zip(group.completions, group.rewards, strict=True):
            facts = [completion.prompt, completion.ids, bool(completion.truncated), float(reward)]
            digest = hashlib.sha256(json.dumps(facts).encode())
            for name in TENSORS:
                digest.update(getattr(completion, name).numpy().tobytes())
            hashes.append(digest.hexdigest())
    return hashes


def _groups(record: dict[str, Any], arrays: dict[str, np.ndarray]) -> list[Group]:
    def split(name: str, lengths: str = "lengths") -> Sequence[torch.Tensor]:
        values = torch.from_numpy(arrays[name])
        return (values if values.is_floating_point() else values.long()).split(arrays[lengths].tolist())

    rows = zip(*map(split, ("tokens", *TENSORS)), arrays["truncated"].tolist(), strict=True)
    groups = []
    for saved, prompt, rewards in zip(
        record["groups"], split("prompts", "prompt_lengths"), arrays["rewards"].tolist(), strict=True
    ):
        completions = [
            Completion(tuple(prompt.tolist()), ids.tolist(), truncated, logp, support_ids=top, support_logp=top_logp)
            for _, (ids, logp, top, top_logp, truncated) in zip(rewards, rows, strict=False)
        ]
        verdicts = [Verdict(**verdict) for verdict in saved["verdicts"]]
        groups.append(Group(Problem(**saved["problem"]), completions, saved["texts"], verdicts, rewards))
    completions = [completion for group in groups for completion in group.completions]
    for completion, entropies in zip(completions, split("entropies") if "entropies" in arrays else (), strict=False):
        completion.token_entropies = entropies
    return groups
