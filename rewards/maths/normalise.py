"""Take off an answer what does not change its meaning: layout, currency, percent signs, and a label such as `x =`."""

import re
import unicodedata

from rewards.maths.units import PRODUCT, QUALIFIER, letters
from rewards.maths.values import UNSIGNED, with_fractions

_SUPERSCRIPTS = re.compile("[⁺⁻⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ]+")
_SUBSCRIPTS = re.compile("[₀-₉]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"√": r"\sqrt ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≈": r"\approx ", "∪": r"\cup ", "~": " "}
    | {"⋅": r"\cdot ", "∶": ":", "≠": r"\ne ", "∈": r"\in ", "∠": r"\angle "}
)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)|boldsymbol)"
_GROUP = r"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)"  # Round brackets may be nested up to three deep.
# The parser would misread these names from numpy, math and SymPy.
_IN_CODE = {"log": r"\ln", "log10": r"\log_{10}", "log2": r"\log_{2}", "inf": r"\infty", "oo": r"\infty", "E": "e"}
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<!\\)\\[,;: ]|\\q?quad\b", " "),
        (r"\s+", " "),
        (r"\b(?:np|numpy|math|sp|sympy)\.(\w+)", lambda name: _IN_CODE.get(name[1], name[1])),
        (r"\ba(sin|cos|tan)(?=\()", r"arc\1"),
        (r"(?<=\d)\.(?= ?(?:[*/)+]|- ?\w)|[eE][+-]?\d)", ""),  # Code may write a float as `2.`.
        (r"\+ ?(?:\\(?:text|mathrm) ?\{ ?)?[Cc]onst(?:ant)?\.? ?\}?(?=[ $]*$)", "+C"),
        (r"^[^A-Za-z=]+=(?= ?[\d.]+ ?\\?%\W*$)", ""),  # Without its percent sign, 0.25 = 25% would be a false equation.
        (r"\\! ?|\\displaystyle|\\(?:left|right)(?![a-z])|(?<!\\)\\[][()]|\\?[$%]|[€£¥₹`]", ""),
        (r" ?\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b", "°"),
        (r"\{,\}", ","),
        (r"^(-?[1-9]\d{0,2}),(\d00|\d50|0\d\d)(?= ?\\(?:pi|sqrt))", r"\1\2"),  # 2,500\pi is not a list.
        (r"^(\d+)(?:st|nd|rd|th|\^\{(?:\\text ?\{)?(?:st|nd|rd|th)\}?\})\.?$", r"\1"),
        (r"\\varnothing\b", r"\\emptyset"),
        (r"\\[hv]?phantom ?\{[^{}]*\}|\\(?:text)?color ?\{[a-z]+\}", ""),
        (r"\{:\}|\\colon\b", ":"),
        (r"\\(?:land|wedge)\b(?=.*(?:[<>=]|\\[lgn]e))", " and "),
        (r"\\(?:lor|vee)\b(?=.*(?:[<>=]|\\[lgn]e))", " or "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\sqrt ?(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (r"(?<=\d) ?[xX] ?(?=10 ?\^)", r"\\times "),
        (r"(?<=\d) x (?=\d[^=]*=)", r"\\times "),  # The x is a times sign in working such as 3 x 4 = 12.
        (r"(?<=[\w)])\*\*(?=[\d(-])", "^"),
        (r"\^ ?(?:([+-]?\d+(?:\.\d+)?)|\{ ?([+-]?) ?(\d+) ?\})", r"^{\1\2\3}"),
        (r"\\(le|ge)q(?:slant)?(?![a-z])", r"\\\1"),
        (r"\.{3,}|\\[lc]dots\b", r"\\dots"),
        (r"\\(?:math(?:bf|it)|boldsymbol) ?\{([a-z])\}", r"{\1}"),  # A bold letter is a vector, and never a unit.
        (_TEXT + " ?", r"\\text"),
        (r"\\text\{ ?\}", ""),
    ]
]
_ROUND_ARGUMENT = re.compile(rf"(?:\\?(sqrt)|\^) ?{_GROUP}")
_TRIGONOMETRY = re.compile(r"(?<![a-z])(?:sin|cos|tan|cot|sec|csc)(?![a-z])(?! ?\^\{-1\}|\W*$)")
_ANGLE = re.compile(r"(\d+(?:\.\d+)?)(?:°| ?(?:\\text\{ ?)?deg(?:rees?)?\b ?\}?)")
_DEGREES = re.compile(r"°(?: ?(?:[CF]\b|\\text\{ ?[CF]\}))?")
_APPROXIMATION = re.compile(r" ?\(?\\approx ?-?[\d.]+(?:\\dots)?\)?$")
_CUT_DECIMAL = re.compile(r"(\.\d+) ?\\dots")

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


def tidy(text: str) -> str:
    """Give each symbol one spelling. The result is still LaTeX, and still has its unit."""
    if not text.isascii():
        text = _SUBSCRIPTS.sub(r"_{\g<0>}", _SUPERSCRIPTS.sub(r"^{\g<0>}", _VULGAR_FRACTION.sub(r" \g<0>", text)))
        text = unicodedata.normalize("NFKC", text)
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)  # type: ignore[call-overload]
    for _ in range(3):
        text = _ROUND_ARGUMENT.sub(lambda match: (r"\sqrt" if match[1] else "^") + f"{{{match[2]}}}", text)
    if _TRIGONOMETRY.search(text):  # In trigonometry a degree is a factor, and not a unit.
        text = _ANGLE.sub(r"(\\frac{\1\\pi}{180})", text).replace("°", r"\frac{\pi}{180}")
    text = " ".join(_DEGREES.sub("", text).split()).strip("* ").rstrip(". ")
    if text.startswith("{") and text.endswith("}") and text.count("{") == 1:
        text = text[1:-1].strip()
    text = text.removeprefix(r"\approx").strip()
    rounded = _APPROXIMATION.search(text)
    if rounded and _is_exact(text[: rounded.start()]):
        text = text[: rounded.start()]
    return _CUT_DECIMAL.sub(r"\1", with_fractions(text))


def _is_exact(text: str) -> bool:
    """Say whether the text before `\\approx` is a value, and not the name of one."""
    value = text.rpartition("=")[2]
    return bool(re.search(r"\d|\\pi|\be\b", value)) and letters(re.sub(r"\\text\{[^{}]*\}", "", value)) <= {"e"}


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
