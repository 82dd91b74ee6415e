"""Find the answer that a completion commits to. Every search here is linear in the length of the text."""

import re
from collections import deque
from typing import NamedTuple

from rewards.errors import UserError

ANSWER_MODES = ("marked", "boxed", "last_number")
MAX_ANSWER_CHARS = 2000

_OTHER_SPACES = re.compile("[\\t\\u00a0\\u2000-\\u200a\\u202f\\u3000]")
# gpt-oss, Muse and Inkling end every message with one token, so for them the start of the answer closes the thought.
_THOUGHT_TAG = re.compile(
    r"(?P<closes></(?:(?:\w+[:_])?think|thinking|thought|reasoning)>|\[/THINK\]|◁/think▷|<channel\|>"
    r"|<\|(?:end_of_thought|END_THINKING|inner_suffix|content_text)\|>|(?:<\|channel\|>final|to=user)<\|message\|>)"
    r"|<(?:(?:\w+[:_])?think|thinking|thought|reasoning)>|\[THINK\]|◁think▷|<\|channel>thought"
    r"|<\|(?:begin_of_thought|START_THINKING|inner_prefix|content_thinking)\|>"
    r"|<\|channel\|>analysis|to=self<\|message\|>",
    re.IGNORECASE,
)
_BOX_PARTS = re.compile(r"(?P<box>\\(?:boxed|fbox)\s{0,8}\{)|\\boxed {1,8}(?P<bare>[^\s${}]+)|\\[\\{}]|[{}]")
_LAYOUT = r"(?:[\s$*.(){}~]|\\[][(),;:! ]|\\(?:q?quad|text|mbox))*+"
_JOINER = re.compile(
    rf"{_LAYOUT}(?P<comma>[,;/])?{_LAYOUT}(?:(?P<word>and/or|and|or|maybe|perhaps|possibly|alternatively)"
    rf"(?:,? (?:maybe|perhaps|possibly|else))?,?{_LAYOUT})?(?:[a-z](?:_\w)? ?= ?{_LAYOUT})?",
    re.IGNORECASE,
)
_OR_BEFORE_BOX = re.compile(rf"\bor\b[a-z ,']{{0,30}}+{_LAYOUT}$", re.IGNORECASE)
_OR_AFTER_BOX = re.compile(rf"{_LAYOUT},?{_LAYOUT}or (?:maybe |perhaps |possibly )?\$?(-?\d+(?:[.,/]\d+)*)(?![\w\\^%])")
_MARKER = re.compile(
    r"^[#* ]{0,8}(?:final )?answer[* \r]{0,4}$"
    r"|(?P<hashes>(?<!#)####(?!#))"
    r"|\banswer(?: to (?:the|this|your) (?:problem|question))?[* ]{0,3}"
    r"(?:(?:is|would be|will be|must be|should be)\b[* ]{0,3}:?|[:=：])"
    r"|(?P<tag><answer>)"
    r"|(?-i:^A:)",
    re.IGNORECASE | re.MULTILINE,
)
_HEADING = re.compile(r"(?:\d+[.):] +)?\**[A-Za-z]{3,}+(?:[ :]|\**\s++\S)")
_CONTROL_TOKEN = r"<[|｜]|</s>|<(?:eos|pad|\w+_of_turn)>"
_SENTENCE_END = re.compile(rf"\n|</answer>|{_CONTROL_TOKEN}|\.[*]{{0,2}} +(?=[A-Z])|,? +(?:because|since)\b")
_TAG_END = re.compile(rf"</answer>|{_CONTROL_TOKEN}|$", re.IGNORECASE)
_TAG_AFTER_BOXES = re.compile(r"<answer>\s*+[^<]++</answer>|\n<answer>\s*+[^<]", re.IGNORECASE)
_OR_BEFORE_TAG = re.compile(r"<answer>([^<]*)</answer>[\s,]*(or|and)[\s,]*$", re.IGNORECASE)
_DISPLAY = re.compile(r"\$\$(.*?)\$\$|\\\[(.*?)\\\]", re.DOTALL)
_SECOND_THOUGHT = re.compile(r"[.*\s]*+((?:or|maybe|perhaps|possibly)\b[^\n]*)", re.IGNORECASE)
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3}){1,20}(?!\d)|\d++)(?:\.\d++)?|(?<![\w.])\.\d++"
_SUFFIX = (
    r"/\d++|[eE][+-]?\d++| ?(?:\\times|\\cdot|×) ?10\^(?:\{[+-]?\d++\}|[+-]?\d++)|\.?\\overline\{\d++\}|(?::\d++)++"
)
_NUMBER = re.compile(rf"(?:(?<![\w)])[-−](?:\\?\$)?)?(?:\\[dt]?frac\{{\d++\}}\{{\d++\}}|(?:{_DIGITS})(?:{_SUFFIX})?)")
_OR_BETWEEN_NUMBERS = re.compile(r"(?:[a-z%]* )?\(?or (?:maybe |perhaps |possibly )?", re.IGNORECASE)


class _Box(NamedTuple):
    start: int
    end: int
    inside: slice  # Copying the text out of nested boxes would take quadratic time.


def extract_answer(completion: str, answer: str = "marked") -> str | None:
    """Return the final answer, or None. Answers offered side by side come back together, so that a hedge fails."""
    check_mode(answer)
    completion = _OTHER_SPACES.sub(" ", _without_thinking(completion))
    if answer == "last_number":
        found = _last_number(completion)
    else:
        found = _boxed(completion)
        if answer == "marked" and (found is None or _TAG_AFTER_BOXES.search(completion.rpartition("\\boxed")[2])):
            found = _marked(completion) or found
    return found if found and len(found) <= MAX_ANSWER_CHARS else None


def last_boxed(text: str) -> str | None:
    """Return the content of the last box whose braces balance, or None if there is none or it is empty."""
    boxes = _boxes(text)
    return (text[boxes[-1].inside].strip() or None) if boxes else None


def tagged_answer(completion: str) -> str | None:
    """Return the content of the last closed `<answer>` outside a thought, as it is written."""
    _, opened, inside = _without_thinking(completion).rpartition("</answer>")[0].rpartition("<answer>")
    return (inside.strip() or None) if opened else None


def gold_answer(gold: str) -> str:
    """Find the answer in a gold that may be a whole worked solution, in the style of MATH, GSM8K or MetaMathQA."""
    if gold.startswith("A:"):  # The gold is a choice with its text.
        return gold.strip()
    gold = _without_thinking(gold).strip() or gold
    return last_boxed(gold) or _marked(gold) or gold.strip()


def check_mode(answer: str) -> None:
    if answer not in ANSWER_MODES:
        raise UserError(f"unknown answer mode {answer!r}; choose one of {', '.join(ANSWER_MODES)}")


def open_thought(opening: str, text: str) -> str:
    """Return the tag of a thought that `opening` leaves open, unless `text` closes it or turns to an `<answer>`."""
    tags = list(_THOUGHT_TAG.finditer(opening))
    if not tags or tags[-1]["closes"] or _THOUGHT_TAG.search(text) or "<answer>" in opening + text:
        return ""
    return tags[-1][0]


def _without_thinking(text: str) -> str:
    """Remove all thoughts. The opening `<think>` may be in the prompt, and a thought that is cut off never closes."""
    if "<" not in text and "THINK]" not in text and "◁" not in text:
        return text
    said: list[str] = []
    start, end, thinking = 0, len(text.rstrip()), False
    for tag in _THOUGHT_TAG.finditer(text):
        closes = bool(tag["closes"])
        if not thinking:
            if closes and start and tag.end() == end:  # A stray second closing tag takes nothing back.
                return "\n".join([*said, text[start : tag.start()]])
            if closes:
                said.clear()
            else:
                said.append(text[start : tag.start()])
        start, thinking = tag.end(), not closes
    rest = text[start:]
    if thinking:  # Only a final answer in its own tags ends a thought that was left open.
        rest = (
            "".join(rest.rpartition("<answer>")[1:])
            if "<answer>" in rest and rest.rstrip().endswith("</answer>")
            else ""
        )
    return "\n".join([*said, rest])


def _boxes(text: str) -> list[_Box]:
    """Find the innermost boxes whose braces balance, in order."""
    if "\\boxed" not in text and "\\fbox" not in text:
        return []
    boxes: list[_Box] = []
    opened: list[re.Match[str]] = []
    for part in _BOX_PARTS.finditer(text):
        if part["bare"]:
            boxes.append(_Box(part.start(), part.end(), slice(*part.span("bare"))))
        elif part["box"] or part[0] == "{":
            opened.append(part)
        elif part[0] == "}" and opened:
            left = opened.pop()
            if left["box"] and not (boxes and boxes[-1].start > left.start()):
                boxes.append(_Box(left.start(), part.end(), slice(left.end(), part.start())))
    return boxes


def _boxed(text: str) -> str | None:
    """Join the last box with those that are listed right before it: `\\boxed{1} or \\boxed{2}` gives `1 or 2`."""
    boxes = _boxes(text)
    if not boxes:
        return None
    last = boxes.pop()
    found = text[last.inside].strip()
    if not found:
        return None
    seen = {found}
    if other := _OR_AFTER_BOX.match(text[last.end : last.end + 80]):
        found += f" or {other[1]}"
    while boxes and len(found) <= MAX_ANSWER_CHARS:
        box = boxes.pop()
        joiner = _joiner(text[box.end : last.start])
        if joiner is None:
            break
        content, last = text[box.inside].strip(), box
        if content and content not in seen:
            seen.add(content)
            found = content + joiner + found
    return found


def _joiner(between: str) -> str | None:
    """Return what joins two neighbouring boxes in a list, or None when the later box is a new statement."""
    if len(between) > 80:
        return None
    if match := _JOINER.fullmatch(between):
        return ", " if (match["word"] or "and").lower() == "and" else " or "
    return " or " if _OR_BEFORE_BOX.search(between) else None


def _marked(text: str) -> str | None:
    """Return what follows the last marker, such as `The answer is`, to the end of its sentence or its tag."""
    # Several markers are tried, since the last may be a Markdown heading or a remark such as "the answer is correct".
    for marker in reversed(deque(_MARKER.finditer(text), maxlen=8)):
        rest = text[marker.end() : marker.end() + 2 * MAX_ANSWER_CHARS].lstrip(" \t\r\n*:")
        if marker["tag"]:  # A stop string may have taken the closing tag.
            found, after = _TAG_END.split(rest, maxsplit=1)[0], len(rest)
            if other := _OR_BEFORE_TAG.search(text[max(0, marker.start() - 200) : marker.start()]):
                found = f"{other[1]} {other[2]} {found}"
        elif display := _DISPLAY.match(rest):
            found, after = display[1] or display[2] or "", display.end()
        else:
            end = _SENTENCE_END.search(rest)
            after = end.start() if end else len(rest)
            found = rest[:after]
        if len(found) > MAX_ANSWER_CHARS:
            return None
        if marker["hashes"] and _HEADING.match(rest):
            continue
        if marker[0] == "A:" and rest[after:].strip(". \r\n"):  # Before the last line, `A:` labels a choice.
            continue
        if other := _SECOND_THOUGHT.match(rest, after):
            found += f" or {other[1]}"
        found = found.strip(" \t\r\n*").rstrip("。 *")
        found = found if re.search(r"\.\d+\.\.\.$", found) else found.rstrip(".。 *")  # The dots of 0.333... must stay.
        if found and "\\boxed" not in found and not found.startswith(("correct", "indeed correct", "right.")):
            return found
    return None


def _last_number(text: str) -> str | None:
    numbers = deque(_NUMBER.finditer(text), maxlen=2)
    if not numbers:
        return None
    between = text[numbers[0].end() : numbers[-1].start()]
    if len(between) < 40 and _OR_BETWEEN_NUMBERS.fullmatch(re.sub(r"[$*,\\]", "", between).lstrip()):
        return f"{numbers[0][0]} or {numbers[-1][0]}"
    return numbers[-1][0]
