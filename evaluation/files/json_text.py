r"""Read JSON that people typed, and find the LaTeX commands whose backslash they forgot to double.

`"\frac"` is valid JSON, and means a form feed and `rac`. So the parser cannot see the mistake, and only the text can.
"""

import json
import math
import re
from typing import Any, NamedTuple

MAX_DEPTH = 100  # Real rows are far shallower than this, and any code can still print or copy a row this deep.
DOUBLE_THEM = "write every backslash twice in JSON"

_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_LETTERS = {character: letter for letter, character in _ESCAPES.items()}
# These LaTeX commands begin like an escape. Ordinary text never has the rest of one after a new line or a tab.
_COMMANDS = r"""
    back[a-z]+ bar barwedge bbox because begin beta beth between bf bfseries big[a-z]* binom black[a-z]+ bm bmatrix
    bmod bold[a-z]* bot bowtie box[a-z]* bra braket breve bullet bumpeq
    fbox flat footnote[a-z]* forall frac frak framebox frown
    nabla natural ncong nearrow newcommand newline newpage ngeq[a-z]* ngtr nleq[a-z]* noalign nobreak noindent
    nolimits nonumber normalsize notag notin nRightarrow nsubseteq nsupseteq nvdash nwarrow neq(?!\s?[.:(=\d_])
    raisebox rangle rbrace rbrack rceil renewcommand restriction rfloor rgroup rho right[a-z]* rlap rtimes rule rvert
    rVert rm(?=\{) ref(?=\{)
    tanh tbinom text(?:bf|it|rm|sf|tt|sc|up|normal|style|color|degree|dollar|su[a-z]+) tfrac therefore theta
    thickapprox thinspace tilde times tiny triangle[a-z]* twoheadrightarrow text(?=\s?\{) tag(?=\{)
    tan(?=\s?[(^{\\\d]|\s[a-zA-Z]\b)
"""
# The rest of these commands may also begin an ordinary line, such as "u = 2x", so they count only inside a formula.
_DOUBTFUL = """
    b[a-z]+ f[a-z]+ ne neg neq nexists ni nleftarrow nless nmid not nparallel nrightarrow nsim nu rm
    tan tau text[a-z]* to top tt
"""
_RELATIONS = ("\ne", "\neq", "\ni", "\nmid", "\nparallel", "\to")
_CLOSED = re.compile(r"[^$\n]*\$(?![\d$])")  # This matches the $ that ends an inline formula, but not a price.
_MARKER = re.compile(r"\\boxed|\x08oxed|####|[Aa]nswer(?: is|:|>)")
_NEAR = 200  # Only this many characters on each side of a match are read, which keeps the search linear.


class Loss(NamedTuple):
    """A LaTeX command that was read as an escape."""

    command: str
    grave: bool  # A slip before the answer, in otherwise sound LaTeX, is not grave. Even the MATH set has some.

    def __str__(self) -> str:
        return f"{self.command} with a single backslash, which JSON reads as a control character"


def _either(commands: str) -> str:
    """Build a pattern that matches any of the commands as JSON would have misread it."""
    names = commands.split()
    rests = {character: [name[1:] for name in names if name[0] == letter] for letter, character in _ESCAPES.items()}
    return "|".join(f"{character}(?:{'|'.join(rest)})(?![a-zA-Z])" for character, rest in rests.items() if rest)


_SURE = re.compile(_either(_COMMANDS))
_ANY = re.compile(f"{_SURE.pattern}|{_either(_DOUBTFUL)}")


def parse_json(text: str) -> Any:
    """Parse JSON, or raise a ValueError that `reason` can put into words."""
    try:
        try:
            value = json.loads(text, strict=False)
        except json.JSONDecodeError:
            raise
        except ValueError:  # Python converts no integer of over 4,300 digits, so very long ones stay text.
            value = json.loads(text, strict=False, parse_int=lambda digits: digits if digits[600:] else int(digits))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    level = [value] if type(value) in (dict, list) else []
    for _ in range(MAX_DEPTH):
        level = [x for box in level for x in (box.values() if type(box) is dict else box) if type(x) in (dict, list)]
        if not level:
            return value
    raise ValueError("it is nested too deeply")


def reason(error: ValueError) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    if "escape" in error.msg and (typed := re.search(r"\\.[a-zA-Z]{0,20}", error.doc[max(0, error.pos - 1) :][:30])):
        return f"{typed[0]} has a single backslash: {DOUBLE_THEM}"
    return error.msg


def lost_backslash(value: Any, *, is_answer: bool = False) -> Loss | None:
    """Find the gravest lost backslash in a cell. If the cell `is_answer`, all of it counts as a formula."""
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        losses = [loss for item in items if (loss := lost_backslash(item, is_answer=is_answer))]
        return max(losses, key=lambda loss: loss.grave, default=None)
    if not isinstance(value, str) or not (lost := _losses(value, is_answer)):
        return None
    answer_at = max((marker.start() for marker in _MARKER.finditer(value)), default=len(value))
    grave = lost if is_answer or "\\" not in value else [hit for hit in lost if hit.start() >= answer_at]
    text = (grave or lost)[0][0]
    return Loss(f"\\{_LETTERS[text[0]]}{text[1:30]}", bool(grave))


def restore_backslashes(value: Any, is_answer: bool = False) -> Any:
    """Give a copy of the cell in which each loss that `lost_backslash` finds is a LaTeX command again."""
    if isinstance(value, dict):
        return {name: restore_backslashes(item, is_answer) for name, item in value.items()}
    if isinstance(value, list):
        return [restore_backslashes(item, is_answer) for item in value]
    for hit in reversed(_losses(value, is_answer)) if isinstance(value, str) else ():
        value = f"{value[: hit.start()]}\\{_LETTERS[hit[0][0]]}{value[hit.start() + 1 :]}"
    return value


def _losses(text: str, is_answer: bool) -> list[re.Match[str]]:
    if not (hits := list(_ANY.finditer(text))):
        return []
    is_formula = is_answer and "\n" not in _ANY.sub("", text)  # An answer of several lines may be a grid of letters.
    return [hit for hit in hits if _SURE.match(text, hit.start()) or _in_formula(hit, is_formula)]


def _in_formula(found: re.Match[str], is_answer: bool) -> bool:
    """Judge from the text around a doubtful match whether it stands in a formula."""
    text = found.string
    before, after = text[max(0, found.start() - _NEAR) : found.start()], text[found.end() : found.end() + _NEAR]
    if found[0] in _RELATIONS and not after.strip():
        return False  # A relation would have a right side.
    if is_answer and not (before and after.lstrip().startswith("=")):  # The answer "v = 1\nu = 2" is sound.
        return True
    if "\\" in before + after or after.startswith((")", ".", ":")) and not before.endswith("("):
        return False  # The writer does double backslashes, or this is the item "e)" of a list.
    line = before.rpartition("\n")[2]
    if line.replace("$$", "").count("$") % 2 and _CLOSED.match(after):
        return True
    spaced = re.search(r"\w $", line) and re.match(r" -?(\d|[a-zA-Z]\b)", after)
    return bool(spaced) and found[0] in _RELATIONS and "\n" not in before + after


def as_json(value: Any) -> Any:
    """Convert a value to one that JSON can hold. An object that prints as its address becomes its type's name."""
    if isinstance(value, dict):
        return {str(name): as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(as_json, value), key=repr)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    if hasattr(value, "tolist") and not isinstance(value, type):
        return as_json(value.tolist())
    return f"<{type(value).__name__}>" if " at 0x" in (text := str(value)) else text
