"""Tell the name that an answer gives its value, as in `x = 5`, from the left side of an equation."""

import re

from rewards.maths.units import PRODUCT, QUALIFIER, letters
from rewards.maths.values import UNSIGNED

# These patterns match the name of an answer before an `=`: x, a_1, f(x), AB, angle A, "the area", (x, y), x:y.
_GREEK = (
    r"\\(?i:(?:var)?(?:epsilon|theta|phi)|alpha|[bz]?eta|gamma|delta|kappa|lambda|[mn]u|xi|rho|sigma|tau|chi|psi|omega"
    r"|ell)"
)
_ACCENTED = rf"\\(?:bar|hat|vec|tilde|dot|overline|overrightarrow) ?(?:\{{(?:[A-Za-z]+|{_GREEK})\}}|[A-Za-z]|{_GREEK})"
_INDEX = r" ?_ ?(?:\w|\{[^{}=]*\})"
_MARK = r"'*|\^\*|\^\{\*\}|\^\{?(?:\\prime ?)+\}?"
_SYMBOL = rf"(?:\\Delta ?)?(?:[A-Za-z]|{_GREEK}|\{{[a-z]\}}|{_ACCENTED})(?:{_INDEX})?(?:{_MARK})"
_CALL = r"(?:\^\{-1\})? ?\((?:[\w ,.\\/{}|]|(?<=\()-|\(\w+\))+\)"
_POINTS = r"(?:m? ?\\(?:angle|triangle) ?)?(?:[A-Z](?:_\{?\d\}?)? ?){1,4}"
_DERIVATIVE = r"\\frac\{d ?[A-Za-z]\}\{d ?[a-z]\}|d[A-Za-z]/d[a-z]"
# A length, an area, an inverse, a probability or a statistic is what is asked for, and seldom an equation to solve.
_QUANTITY = (
    r"\|[A-Z]{2}\||\[[A-Z]{3,}\]|m? ?\\angle ?\d|[A-Z]\^\{-1\}|pO?H"
    r"|(?:[EP]|\\mathbb\{[EP]\}|\\?(?:Pr|Var|Cov|gcd|lcm|det|max|min)) ?(?:\([^()]+\)|\[[^][]+\])"
    rf"|\\(?:det|max|min|lim)(?:{_INDEX})? ?{_SYMBOL}(?:{_CALL})?"
)
# A formula in lengths, areas and angles is a name too, as is a ratio of indexed names. A formula such as x/y is not.
_SEGMENT = r"(?:[A-Z](?:_\{?\d\}?)? ?){2}"
_MEASURE = (
    rf"(?:{_SEGMENT}|\|{_SEGMENT}\||\\overline ?\{{{_SEGMENT}\}}|\[[A-Z ]{{3,}}\]|[A-Z]_\{{[^{{}}=]*[A-Z]{{3}} ?\}}"
    r"|m? ?\\angle ?(?:[A-Z](?:_\{?\d\}?)? ?){1,3})(?:\^\{2\})?"
)
_TERM = rf"(?:{_MEASURE}|(?:[A-Za-z]|{_GREEK}){_INDEX})"
_FORMULA = (
    rf"{_TERM}(?: ?[:/] ?{_TERM})+|\\frac ?\{{ ?{_TERM} ?\}} ?\{{ ?{_TERM} ?\}}"
    rf"|{_MEASURE}(?: ?(?:[-+]|\\cdot|\\times) ?{_MEASURE})*|\\(?:sin|cos|tan|cot) ?{_POINTS}"
)
_WORDS = r"(?P<words>[A-Za-z]{3,}(?: [A-Za-z]+)*)"
_NAME = rf"(?:{_SYMBOL}(?:{_CALL})?|{_POINTS}|{_DERIVATIVE}|{_QUANTITY}|{_WORDS}|{_FORMULA})"
_NAME_LAST = re.compile(rf"^(-?(?:{UNSIGNED})) ?= ?({_SYMBOL})$")
_LABEL = re.compile(
    rf"(?:^|(?<=[,;])|(?<= or)|(?<= and)) ?(?P<name>{_NAME}|\({_SYMBOL}(?: ?, ?{_SYMBOL})+\)"
    r"|[A-Za-z]+(?: ?: ?[A-Za-z]+)+) ?(?:=|\\in\b|\\approx) ?"
)


def without_labels(answer: str, gold: str) -> tuple[str, str]:
    """Take off a label: `x = 5` states 5, and `x + y = 5` does not. If both sides have labels, they must agree."""
    if not re.search(r"=|\\in\b|\\approx", answer + gold):
        return answer, gold
    (names, ours), (gold_names, theirs) = _labelled(answer), _labelled(gold)
    if names and gold_names:
        return (ours, theirs) if names == gold_names and len(names) == 1 else (answer, gold)
    return (answer if "=" in gold else ours), (gold if "=" in answer else theirs)


def _labelled(text: str) -> tuple[set[str], str]:
    """Return the names that `text` assigns to, and its values. The values of different variables form a tuple."""
    text = _NAME_LAST.sub(r"\2=\1", text)
    labels = list(_LABEL.finditer(text))
    names = [label["name"].replace(" ", "") for label in labels]
    if not labels or labels[0].start() > 0:
        return set(), text
    ends = [label.start() for label in labels[1:]] + [len(text)]
    values = [
        re.sub(r"[,; ]*(?:\b(?:or|and))?$", "", text[one.end() : end]) for one, end in zip(labels, ends, strict=True)
    ]
    for label, name, stated in zip(labels, names, values, strict=True):
        words = label["words"]
        if words and (PRODUCT.fullmatch(words) or QUALIFIER.search(words)) or name in letters(stated):
            return set(), text  # The text is an equation, as xyz = 8 and x = 2x + 1 are.
    if len({name.partition("_")[0] for name in names}) == 1:
        return set(names), (" or " if " or " in text else ", ").join(values)
    if len(set(names)) < len(names) or " or " in text:
        return set(), text
    if set(names) <= set("xyz") or set(names) <= set("abcd"):
        values = [stated for _, stated in sorted(zip(names, values, strict=True))]
    return set(names), f"({', '.join(values)})"
