"""The study's page: what each rule removed, as plots and as completions coloured by token."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from evaluation.pages.page import Mark, Passage, Section, Table, Tile, write_page
from evaluation.pages.plots import COLOURS, GREY, Chart, Series, lines
from trainer.diagnose.frozen import FrozenBatch
from trainer.diagnose.record import Record
from trainer.diagnose.rules import RULES, Arrays

Entry = dict[str, Any]
SIGNS = ("positive", "negative")
SHOWN = 6  # completions for each sign of the advantage
LONGEST_CHARACTER = 4  # tokens, when each holds one byte


def write_study_page(record: Record, batch: FrozenBatch | None, tokenizer: Any) -> Path:
    config, updates = record.config, record.updates
    facts = [config["model"]["name"], config["run"]["method"], f"{config['optim']['name']} {config['optim']['lr']:g}"]
    facts += [config["run"]["hardware"]["precision"], f"{len(updates)} updates"]
    warnings = [f"Stopped early: {record.results['stopped']}."] if record.results["stopped"] else []
    sections = []
    if batch:
        facts += [f"{len(batch.groups)} × {len(batch.groups[0].completions)}", f"batch {batch.sha256[:12]}"]
        if all(group.constant for group in batch.groups):
            warnings.append("Every group has equal rewards, so no token has an advantage and none can be removed.")
    if batch and updates:
        sections = [
            _removed(updates),
            _movement(updates),
            _sentinels(record.sentinels),
            _completions(record, batch, tokenizer),
            _tables(updates),
        ]
    return write_page(record.path / "report.html", "Frozen-batch study", sections, facts, warnings)


def _removed(updates: list[Entry]) -> Section:
    at_stake = sum(entry["tokens"][sign] for entry in updates for sign in SIGNS)
    tiles = []
    for name, label in RULES.items():
        up, down = (sum(entry["removed"][name][sign] for entry in updates) for sign in SIGNS)
        share = f"{(up + down) / max(at_stake, 1):.2%}"
        tiles.append(Tile(f"{label} removes", share, f"{up:,} tokens with A > 0, {down:,} with A < 0"))
    leaks = sum(check["removed_with_gradient"] for entry in updates for check in entry["autograd"].values())
    tiles.append(Tile("Removed tokens with a gradient", f"{leaks:,}", "by autograd", "worse" if leaks else "better"))

    def shares(name: str) -> Chart:
        def share(sign: str) -> Callable[[Entry], float | None]:
            return lambda e: 100 * e["removed"][name][sign] / e["tokens"][sign] if e["tokens"][sign] else None

        series = [_series("A > 0", updates, share("positive")), _series("A < 0", updates, share("negative"))]
        return lines(f"{RULES[name]}: % of tokens removed", series, "update")

    note = (
        "Only the method that trains acts; every rule is asked about the same tensors. Shares are of the tokens that "
        "have an advantage A. DPPO compares the policy p with the sampler q; PPO and GSPO, with the initial policy."
    )
    return Section("What each rule removes", note, tiles, [shares(name) for name in RULES])


def _movement(updates: list[Entry]) -> Section:
    rules = updates[0]["rules"]

    def quantiles(name: str, levels: dict[str, str]) -> list[Series]:
        return [
            Series(label, _numbers(updates), _floats([entry["quantiles"][name][level] for entry in updates]))
            for level, label in levels.items()
        ]

    def limit(label: str, value: float) -> Series:
        return Series(label, _numbers(updates), [value] * len(updates), colour=GREY, dashed=True)

    def histogram(title: str, labels: dict[str, str]) -> Chart:
        edges = updates[0]["q_histogram"]["edges"]
        bins = [50 * (low + high) for low, high in zip(edges, edges[1:], strict=False)]
        counts = {name: np.sum([entry["q_histogram"][name] for entry in updates], 0) for name in labels}
        series = [Series(labels[name], bins, list(100 * row / max(row.sum(), 1))) for name, row in counts.items()]
        return lines(title, series, "q in %, in ten bins")

    gaps = quantiles("abs_p_minus_q", {"0.5": "median", "0.9": "90%", "0.99": "99%", "1": "most"})
    gaps += [limit("δ", rules["dppo"]["delta"])] if rules["dppo"]["divergence"] == "binary_tv" else []
    ratios = quantiles("p_over_q", {"0.01": "1%", "0.1": "10%", "0.5": "median", "0.9": "90%", "0.99": "99%"})
    kl = [_series("KL", updates, lambda entry: entry["quatro"]["kl"]), limit("δ", rules["quatro"]["delta"])]
    hits = [_series("", updates, lambda entry: entry["ratio_cap_hits"])]
    charts = [
        lines("|p − q|", gaps, "update"),
        lines("Ratio p / q", ratios, "update"),
        lines("QUATRO's KL", kl, "update"),
        histogram("% of all tokens, by q", {"all": ""}),
        histogram("% of removed, by q", RULES),
        lines(f"Tokens with p / q above {rules['dppo']['ratio_cap']:g}", hits, "update"),
    ]
    return Section("How far the policy moved", "Each update is measured before its own optimiser step.", charts=charts)


def _sentinels(entries: list[Entry]) -> Section:
    by_sign = {1: COLOURS[0], -1: COLOURS[1]}

    def chart(title: str, against: str, metric: str) -> Chart:
        series = [
            Series(
                "",
                _numbers(entries),
                _floats([entry["sentinels"][index][against][metric] for entry in entries]),
                colour=by_sign.get(np.sign(row["advantage"]), GREY),
            )
            for index, row in enumerate(entries[0]["sentinels"])
        ]
        drawn = lines(title, series, "updates made")
        return Chart(title, drawn.svg, [("A > 0", COLOURS[0]), ("A < 0", COLOURS[1])])

    charts = [
        chart("Σ log p / q", "sampler", "log_ratio"),
        chart("Σ log p / initial", "initial", "log_ratio"),
        chart("Largest |p − q|", "sampler", "max_abs_gap"),
    ]
    return Section("Sentinels", "One completion from each minibatch, followed through the study.", charts=charts)


def _completions(record: Record, batch: FrozenBatch, tokenizer: Any) -> Section:
    latest: dict[int, tuple[int, Arrays]] = {}
    last_updates = {entry["minibatch"]: entry for entry in record.updates if entry["tokens"]["all"]}
    for entry in last_updates.values():
        arrays = record.arrays(entry)
        names = ("logp", "sampler_logp", *(f"{name}_removed" for name in RULES))
        for number, end, length in zip(
            arrays["completions"], arrays["lengths"].cumsum(), arrays["lengths"], strict=True
        ):
            latest[int(number)] = entry["update"], {name: arrays[name][end - length : end] for name in names}

    def interest(number: int) -> list[int]:
        return [-int(latest[number][1][f"{name}_removed"].sum()) for name in RULES]

    completions, size, passages = batch.completions, len(batch.groups[0].completions), []
    ranked = sorted(latest, key=interest)
    positive = [number for number in ranked if completions[number].advantage > 0]
    negative = [number for number in ranked if completions[number].advantage < 0]
    chosen = positive[:SHOWN] + negative[:SHOWN]
    for number in sorted(chosen, key=interest) or ranked[:SHOWN]:
        (update, seen), completion, group = latest[number], completions[number], batch.groups[number // size]
        pieces, columns = token_texts(tokenizer, completion.ids), {}
        hints = [f"q {q:.3g} → p {p:.3g}" for q, p in np.exp([seen["sampler_logp"], seen["logp"]]).T]
        tone = "up" if completion.advantage > 0 else "down"
        for name, label in RULES.items():
            removed = seen[f"{name}_removed"]
            columns[f"{label} removes {removed.sum()} of {len(pieces)}"] = [
                Mark(piece, tone, hint) if gone else Mark(piece)
                for piece, hint, gone in zip(pieces, hints, removed, strict=True)
            ]
        facts = f"reward {group.rewards[number % size]:.3g} · advantage {completion.advantage:+.3g}"
        passages.append(Passage(f"Completion {number} at update {update} · {facts}", group.problem.text, columns))
    note = (
        "The completions that lose most, at their last update. A removed token is blue where the advantage is "
        "positive, and orange where it is negative. Point at one for its probabilities."
    )
    return Section("Token by token", note, passages=passages)


def _tables(updates: list[Entry]) -> Section:
    columns = ["update", "minibatch", "loss", "grad norm", "tokens + / −", *(f"{r} + / −" for r in RULES.values())]
    rows = [
        [
            *(str(entry[key]) for key in ("update", "minibatch")),
            *(f"{value:.3g}" for value in _floats([entry["loss"], entry["grad_norm"]])),
            *(f"{part['positive']:,} / {part['negative']:,}" for part in [entry["tokens"], *entry["removed"].values()]),
            entry["minibatch_sha256"][:12],
        ]
        for entry in updates
    ]
    keys = [[name, ", ".join(f"{k}={v}" for k, v in rule.items())] for name, rule in updates[0]["rules"].items()]
    tables = [Table([*columns, "sha256"], rows), Table(["rule", "keys"], keys, "The rules' keys", folded=True)]
    return Section("Every update", tables=tables)


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """The text that each token adds. A character that spans several tokens goes to the last of them."""
    pieces, before, start = [], 0, 0
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[before:end])  # with the piece before, since a first token may lose its space
        if text.endswith("\ufffd") and end - start < LONGEST_CHARACTER and end < len(ids):
            pieces.append("")
        else:
            pieces.append(text[len(tokenizer.decode(ids[before:start])) :])
            before, start = start, end
    return pieces


def _series(label: str, updates: list[Entry], value: Callable[[Entry], float | None]) -> Series:
    return Series(label, _numbers(updates), _floats([value(entry) for entry in updates]))


def _numbers(entries: list[Entry]) -> list[int]:
    return [entry["update"] for entry in entries]


def _floats(values: list[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]
