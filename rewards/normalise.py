"""Take off an answer what does not change its meaning: layout, currency, percent signs and units.

math-verify's own removal of units is not used, because it turns `5 \\text{ or } \\frac{1}{2}` into `5`.
"""

import re
import unicodedata

_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "⁄": "/", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty "}
    | {"√": r"\sqrt ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≈": r"\approx ", "∪": r"\cup ", "~": " "}
)
_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it)|boldsymbol)"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<!\\)\\[,;: ]|\\q?quad\b", " "),
        (r"\s+", " "),
        (r"\\! ?|\\displaystyle|\\(?:left|right)(?![a-z])|(?<!\\)\\[][()]|\\?[$%]|[€£¥₹`]", ""),
        (r"\^ ?(?:\\circ|\{ ?\\circ ?\})|\\degree\b|°", "°"),
        (r"°(?: ?(?:[CF]\b|\\(?:text|mathrm)\{ ?[CF]\}))?", ""),
        (r"\{,\}", ","),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
        (r"\\sqrt ?(\d+)", r"\\sqrt{\1}"),
        (r"\\(le|ge)q(?:slant)?(?![a-z])", r"\\\1"),
        (r"\\(?:math(?:bf|it)|boldsymbol) ?\{([a-z])\}", r"{\1}"),  # a vector, and never a unit
        (_TEXT + " ?", r"\\text"),
        (r"\\text\{ ?\}", ""),
        (r"(?<=\d:\d\d) ?[AaPp]\.?[Mm]\b\.?", ""),
    ]
]
_TEXT_GROUP = re.compile(r"\\text\{([^{}]*)\}")
_POWER = r"(?:\^\{?-?\d\}?)?"
_SHORT_UNITS = "[cmkd]m|[km]g|m[lL]|ft|in|yds?|mi|lbs?|oz|hrs?|[mk]ph|kmh|sq|cu|mL|kW|Hz|m/s"
_TEXT_UNIT = re.compile(rf"(?<=[^ _^(,=+-]) ?/?\\text\{{([A-Za-z ./'-]+{_POWER}) ?\}}{_POWER}$")
_BARE_UNIT = re.compile(rf"(?<=[\d}}])(?: ?(?:{_SHORT_UNITS})\b| [A-Za-z][a-z]{{2,}})[A-Za-z ./'-]*{_POWER}$")
_VARIABLES = re.compile(r"abc\w?|[b-df-hj-np-tv-z]{3,}")  # a product such as `2 xyz` is no unit
_APPROXIMATION = re.compile(r"(?<=[\d})]) ?\(?\\approx ?-?[\d.]+(?:\\[lc]?dots)?\)?$")

# Words that change a value or take it back, so are never dropped as a unit or as talk around a number.
QUALIFIER = re.compile(
    r"n['’]t\b|\b(?:or|n?either|no[rt]?|never|cannot|and|to|than|least|most|between|over|under|above|below|except"
    r"|maybe|perhaps|possibly|wrong|incorrect|otherwise|unless|if|plus|minus|negative|divided|squared|cubed|factorial"
    r"|root|sqrt|pi|sin|cos|tan|cot|log|ln|exp|mod|base|i|e|zero|one|two|three|four|five|six|seven|eight|nine|ten"
    r"|dozens?|half|halves|thirds?|fourths?|fifths?|tenths?|twice"
    r"|hundred(?:th)?s?|thousand(?:th)?s?|[mb]illions?|trillions?)\b",
    re.IGNORECASE,
)


def normalise(answer: str) -> str:
    """`\\$1{,}000 \\text{ dollars}.` becomes `1,000`. The result is still LaTeX."""
    text = _SUPERSCRIPTS.sub(lambda match: f"^{{{match[0]}}}", answer)
    text = unicodedata.normalize("NFKC", _VULGAR_FRACTION.sub(r" \g<0>", text)).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = " ".join(text.split()).strip("* ").rstrip(". ")
    if text.startswith("{") and text.endswith("}") and text.count("{") == 1:
        text = text[1:-1].strip()
    text = _APPROXIMATION.sub("", text.removeprefix(r"\approx").strip())
    for _ in range(3):  # as in \text{km}/\text{h}
        text = _without_unit(text, _TEXT_UNIT)
    text = " ".join(_TEXT_GROUP.sub(r" \1 ", text).split()).rstrip(". ")
    return _without_unit(text, _BARE_UNIT)


def _without_unit(text: str, pattern: re.Pattern[str]) -> str:
    unit = pattern.search(text)
    if unit is None:
        return text
    value, words = text[: unit.start()].rstrip(), unit[0].replace(r"\text", "")
    if QUALIFIER.search(words) or not re.search(r"\d|\\pi", value):
        return text
    if pattern is _BARE_UNIT and _VARIABLES.fullmatch(words.strip()) and not re.fullmatch(_SHORT_UNITS, words.strip()):
        return text
    return value
