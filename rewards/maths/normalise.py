"""Take off an answer what does not change its meaning: layout, currency and percent signs."""

import re
import unicodedata

from rewards.maths.units import letters
from rewards.maths.values import with_fractions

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
