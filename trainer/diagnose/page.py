"""The page of a diagnosis: the tokens that each rule removed, as charts and as coloured completions."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from evaluation.files.runs import Row
from evaluation.pages.page import Table, Tile, write_page
from evaluation.pages.plots import COLOURS, GREY, Chart, Series, lines
from trainer.diagnose.frozen import FrozenBatch
from trainer.diagnose.record import Record
from trainer.diagnose.rules import RULES, Arrays

SIGNS = {"positive": "A > 0", "negative": "A < 0"}  # Tokens are counted by the sign of their advantage A.
SHOWN = 6  # The page shows this many completions for each sign.
LONGEST_CHARACTER = 4  # A character spans at most this many tokens, when each token holds one byte.


def write_diagnosis_page(record: Record, batch: FrozenBatch | None, tokenizer: Any) -> Path:
    config, updates = record.config, record.updates
    facts = [config["model"]["name"], config["run"]["method"], f"{config['optim']['name']} {config['optim']['lr']:g}"]
    facts += [config["run"]["hardware"]["precision"], f"{len(updates)} updates"]
    warnings = [f"Stopped early: {record.results['stopped']}."] if record.results["stopped"] else []
    content: Row = {"title": "Frozen-batch diagnosis", "facts": facts, "warnings": warnings}
    if batch:
        facts += [f"{len(batch.groups)} × {len(batch.groups[0].completions)}", f"batch {batch.sha256[:12]}"]
        if all(group.constant for group in batch.groups):
            warnings.append("Every group has equal rewards, so no token has an advantage and none can be removed.")
    if batch and updates:
        content |= {"tiles": _tiles(updates), "removed": [_removed(updates, rule) for rule in RULES]}
        content |= {"movement": _movement(updates), "sentinels": _sentinels(record.sentinels)}
        content |= {"passages": _passages(record, batch, tokenizer), "tables": _tables(updates)}
    return write_page(record.path / "report.html", "diagnosis.html", **content)


def _line(label: str, entries: list[Row], values: Iterable[float | None], **style: Any) -> Series:
    """Make a line of one value for each update. A value of None leaves a gap."""
    return Series(label, [entry["update"] for entry in entries], np.array(list(values), dtype=float).tolist(), **style)


def _tiles(updates: list[Row]) -> list[Tile]:
    with_advantage = sum(entry["tokens"][sign] for entry in updates for sign in SIGNS)
    tiles = []
    for rule, label in RULES.items():
        up, down = (sum(entry["removed"][rule][sign] for entry in updates) for sign in SIGNS)
        share = f"{(up + down) / max(with_advantage, 1):.2%}"
        tiles.append(Tile(f"{label} removes", share, f"{up:,} tokens with A > 0, {down:,} with A < 0"))
    leaks = sum(check["removed_with_gradient"] for entry in updates for check in entry["autograd"].values())
    return [*tiles, Tile("Removed tokens with a gradient", f"{leaks:,}", "by autograd", "worse" if leaks else "better")]


def _removed(updates: list[Row], rule: str) -> Chart:
    def percent(entry: Row, sign: str) -> float | None:
        return 100 * entry["removed"][rule][sign] / entry["tokens"][sign] if entry["tokens"][sign] else None

    series = [_line(label, updates, (percent(entry, sign) for entry in updates)) for sign, label in SIGNS.items()]
    return lines(f"{RULES[rule]}: % of tokens removed", series, "update")


def _movement(updates: list[Row]) -> list[Chart]:
    """Chart how far the policy p has moved from the sampler q."""
    dppo, quatro = (updates[0]["rules"][rule] for rule in ("dppo", "quatro"))

    def quantiles(name: str, labels: dict[str, str]) -> list[Series]:
        return [_line(labels[at], updates, (entry["quantiles"][name][at] for entry in updates)) for at in labels]

    def limit(rule: Row) -> Series:
        return _line("δ", updates, [rule["delta"]] * len(updates), colour=GREY, dashed=True)

    def histogram(title: str, labels: dict[str, str]) -> Chart:
        bins = [50 * (low + high) for low, high in pairwise(updates[0]["q_histogram"]["edges"])]
        counts = {name: np.sum([entry["q_histogram"][name] for entry in updates], 0) for name in labels}
        series = [Series(labels[name], bins, list(100 * row / max(row.sum(), 1))) for name, row in counts.items()]
        return lines(title, series, "q in %, in ten bins")

    gaps = quantiles("abs_p_minus_q", {"0.5": "median", "0.9": "90%", "0.99": "99%", "1": "most"})
    ratios = quantiles("p_over_q", {"0.01": "1%", "0.1": "10%", "0.5": "median", "0.9": "90%", "0.99": "99%"})
    kl = _line("KL", updates, (entry["quatro"]["kl"] for entry in updates))
    capped = _line("", updates, (entry["ratio_cap_hits"] for entry in updates))
    return [
        lines("|p − q|", [*gaps, limit(dppo)] if dppo["divergence"] == "binary_tv" else gaps, "update"),
        lines("Ratio p / q", ratios, "update"),
        lines("QUATRO's KL", [kl, limit(quatro)], "update"),
        histogram("% of all tokens, by q", {"all": ""}),
        histogram("% of removed, by q", RULES),
        lines(f"Tokens with p / q above {dppo['ratio_cap']:g}", [capped], "update"),
    ]


def _sentinels(entries: list[Row]) -> list[Chart]:
    def chart(title: str, against: str, metric: str) -> Chart:
        series = []
        for index, sentinel in enumerate(entries[0]["sentinels"]):
            colour = {1: COLOURS[0], -1: COLOURS[1]}.get(np.sign(sentinel["advantage"]), GREY)
            values = (entry["sentinels"][index][against][metric] for entry in entries)
            series.append(_line("", entries, values, colour=colour))
        return replace(lines(title, series, "updates made"), legend=list(zip(SIGNS.values(), COLOURS, strict=False)))

    return [
        chart("Σ log p / q", "sampler", "log_ratio"),
        chart("Σ log p / initial", "initial", "log_ratio"),
        chart("Largest |p − q|", "sampler", "max_abs_gap"),
    ]


def _passages(record: Record, batch: FrozenBatch, tokenizer: Any) -> list[Row]:
    """Choose the completions that lose the most tokens, and give their tokens as their last update saw them."""
    latest: dict[int, tuple[int, Arrays]] = {}  # For each completion, this holds its last update and its arrays there.
    names = ("logp", "sampler_logp", *(f"{rule}_removed" for rule in RULES))
    for entry in {entry["minibatch"]: entry for entry in record.updates if entry["tokens"]["all"]}.values():
        arrays = record.arrays(entry)
        pieces = {name: np.split(arrays[name], arrays["lengths"].cumsum()) for name in names}
        for place, number in enumerate(arrays["completions"].tolist()):
            latest[number] = entry["update"], {name: pieces[name][place] for name in names}

    def most_removed(number: int) -> list[int]:
        return [-int(latest[number][1][f"{rule}_removed"].sum()) for rule in RULES]

    completions, size, passages = batch.completions, len(batch.groups[0].completions), []
    ranked = sorted(latest, key=most_removed)
    positive = [number for number in ranked if completions[number].advantage > 0]
    negative = [number for number in ranked if completions[number].advantage < 0]
    for number in sorted(positive[:SHOWN] + negative[:SHOWN], key=most_removed) or ranked[:SHOWN]:
        (update, seen), completion, group = latest[number], completions[number], batch.groups[number // size]
        texts, (q, p) = token_texts(tokenizer, completion.ids), np.exp([seen["sampler_logp"], seen["logp"]])
        passage = {"number": number, "update": update, "problem": group.problem.text}
        passage |= {"reward": group.rewards[number % size], "advantage": completion.advantage}
        removed = {label: seen[f"{rule}_removed"] for rule, label in RULES.items()}
        passages.append(passage | {"tokens": list(zip(texts, q, p, strict=True)), "removed": removed})
    return passages


def _tables(updates: list[Row]) -> list[Table]:
    columns = ["update", "minibatch", "loss", "grad norm", "tokens + / −", *(f"{r} + / −" for r in RULES.values())]
    rows = [
        [
            *(str(entry[key]) for key in ("update", "minibatch")),
            *("nan" if entry[key] is None else f"{entry[key]:.3g}" for key in ("loss", "grad_norm")),
            *(f"{part['positive']:,} / {part['negative']:,}" for part in [entry["tokens"], *entry["removed"].values()]),
            entry["minibatch_sha256"][:12],
        ]
        for entry in updates
    ]
    keys = [[name, ", ".join(f"{k}={v}" for k, v in rule.items())] for name, rule in updates[0]["rules"].items()]
    return [Table([*columns, "sha256"], rows), Table(["rule", "keys"], keys, "The rules' keys", folded=True)]


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """Give the text that each token adds. A character that spans several tokens goes to the last of them."""
    pieces, before, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        # The piece before is decoded too, since a tokenizer may drop the space of a first token.
        text = tokenizer.decode(ids[before:end])
        if text.endswith("\ufffd") and end - start < LONGEST_CHARACTER and end < len(ids):
            pieces.append("")
        else:
            pieces.append(text[len(tokenizer.decode(ids[before:start])) :])
            before, start = start, end
    return pieces
