"""Put a finished contest's result into words."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from evaluation.metrics.names import PERCENT, number, span
from evaluation.stats.contest import CONTROL, VERDICT, Contest, Family, Match
from evaluation.stats.verdicts import DISPUTED, EQUAL, IDENTICAL, OPEN

UNMATCHED = "awaits a rematch"
MOST_NAMED = 3  # A sentence names at most this many pairs, and counts them if there are more.


def answer(contest: Contest, families: Sequence[Family]) -> list[str]:
    """Say in at most three sentences who won, what became of the other pairs, and whether training helped at all."""
    pairs, controlled = matches(families, VERDICT), matches(families, CONTROL)
    winners = _winners(contest, pairs) if pairs else "No two methods are compared, so there is no winner"
    parts = [winners, "; ".join(_other_pairs(contest, pairs)), _gain(contest, controlled)]
    return [f"{part}." for part in parts if part]


def matches(families: Sequence[Family], section: str) -> list[Match]:
    return [match for family in families if family.section == section for match in family.matches]


def verdict_text(family: Family, match: Match) -> str:
    """Write a pair's verdict for a table."""
    if match.verdict in (EQUAL, IDENTICAL):
        return match.verdict
    side = match.sides[match.ahead == match.second]
    if match.leader:
        return f"{side} {'wins' if family.section == VERDICT else 'is higher'}"
    if not match.again:
        return "within noise"
    first = f"{side} leads" if match.ahead else "close"
    return f"{first}; the budget ended before a rematch" if match.awaits_rematch else f"{first}, but not in the rematch"


def listed(words: Iterable[str]) -> str:
    *rest, last = words
    return f"{', '.join(rest)} and {last}" if rest else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def amount(metric: str, value: float) -> str:
    return number(metric, value) + (" points" if metric.startswith(PERCENT) else "")


def _winners(contest: Contest, pairs: list[Match]) -> str:
    metric = contest.metric

    def win(match: Match) -> str:
        sign = match.gap.sign()
        winner, loser = match.sides[::sign]
        ends = sorted(sign * end for end in match.gap.interval())
        return f"{winner} beats {loser}{_at(match)} by {amount(metric, sign * match.gap.value)} ({span(metric, ends)})"

    won = sorted((match for match in pairs if match.leader), key=lambda match: -abs(match.gap.value))
    if not won:
        return f"No method is shown to beat another in {metric}"
    if len(won) > MOST_NAMED:
        return f"{len(won)} of the {len(pairs)} pairs have a winner in {metric}; at the widest, {win(won[0])}"
    return f"In {metric}, {listed(map(win, won))}"


def _other_pairs(contest: Contest, pairs: list[Match]) -> list[str]:
    """Write a clause for each verdict that is no win. An open pair is not equal, so its clause bounds the gap."""
    by_verdict, clauses = defaultdict(list), []
    for match in pairs:
        by_verdict[UNMATCHED if match.awaits_rematch else match.verdict].append(match)
    if (equal := by_verdict[EQUAL]) and contest.margin:
        clauses.append(f"{_subject(equal)} equal within {amount(contest.metric, contest.margin)}")
    if disputed := by_verdict[DISPUTED]:
        clauses.append(f"{_subject(disputed)} undecided, since a rematch at one setting gave another result")
    if unmatched := by_verdict[UNMATCHED]:
        clauses.append(f"{_subject(unmatched)} undecided, since the budget ended before a rematch")
    if undecided := by_verdict[OPEN]:
        gaps = [gap for match in undecided for gap in (match.gap, match.rematch) if gap]
        widest = max(abs(end) for gap in gaps for end in gap.interval())
        after = f"after {counted(max(match.seeds for match in undecided), 'seed')}"
        bound = f"could differ by up to {amount(contest.metric, widest)}" if widest else "had the same scores"
        clauses.append(f"{_subject(undecided)} undecided {after}, and {bound}")
    if identical := by_verdict[IDENTICAL]:
        clauses.append(f"{_subject(identical)} the same method")
    return clauses


def _subject(pairs: list[Match]) -> str:
    if len(pairs) > 1:
        return f"{len(pairs)} pairs are"
    return f"{listed(pairs[0].sides)}{_at(pairs[0])} are"


def _at(match: Match) -> str:
    return f" at {match.shared}" if match.shared else ""


def _gain(contest: Contest, controlled: list[Match]) -> str:
    metric = contest.metric
    scores = [arm.values[metric].mean() for arm in contest.arms]
    percent = "%" * metric.startswith(PERCENT)
    start, low, high = (
        number(metric, value) + percent for value in (contest.start.values[metric].mean(), min(scores), max(scores))
    )
    text = f"Training took {metric} from {start} to {low if low == high else f'between {low} and {high}'}"
    if not controlled:
        return text
    ahead = sum(match.leader == match.first for match in controlled)
    if 0 < ahead < len(controlled):
        who = f"{ahead} of the {len(controlled)} arms beat{'s' * (ahead == 1)}"
    else:
        who = "every arm beats" if ahead else "no arm is shown to beat"
    return f"{text}, and {who} a control with shuffled rewards"
