"""Tell the unit at the end of an answer from variables, and from words that change its meaning.

math-verify's own removal of units is not used, because it turns `5 \\text{ or } \\frac{1}{2}` into `5`.
"""

import re

_TEXT_GROUP = re.compile(r"\\text\{([^{}]*)\}")
_POWER = r"(?:\^\{?-?\d\}?)?"
_SHORT_UNITS = "[cmkd]m|[km]g|m[lL]|ft|in|yds?|mi|lbs?|oz|hrs?|[mk]ph|kmh|sq|cu|mL|kW|Hz|m/s"
_TEXT_UNIT = re.compile(rf"(?<=[^ _^(,=+-]) ?/?\\text\{{([A-Za-z ./'-]+{_POWER}) ?\}}{_POWER}$")
_BARE_UNIT = re.compile(
    rf"(?<=[\d}}])(?: ?(?:{_SHORT_UNITS})\b| [A-Za-z][a-z]{{2,}})"
    rf"(?:[A-Za-z ./']|(?<=[a-z]{{2}})-(?=[a-z]{{3}}))*{_POWER}$"
)
PRODUCT = re.compile(r"(?i:abc\w?|[a-z]?xyz?|[b-df-hj-np-tv-z]{3,})")  # These letters are variables, as in `2 xyz`.

# These words change a value or take it back, so they are never dropped as a unit or as talk around a number.
QUALIFIER = re.compile(
    r"n['’]t\b|\b(?:or|n?either|no[rt]?|never|cannot|and|to|than|least|most|between|over|under|above|below|except"
    r"|maybe|perhaps|possibly|wrong|incorrect|otherwise|unless|if|plus|minus|negative|divided|squared|cubed|factorial"
    r"|root|sqrt|pi|sin|cos|tan|cot|log|ln|exp|mod|base|i|e|zero|one|two|three|four|five|six|seven|eight|nine|ten"
    r"|dozens?|half|halves|thirds?|fourths?|fifths?|tenths?|twice|[nxyz]|lakhs?|crores?"
    r"|hundred(?:th)?s?|thousand(?:th)?s?|[mb]illions?|trillions?)\b",
    re.IGNORECASE,
)

# Each group lists the spellings of one unit. Other units are dropped without being compared.
_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre kph kmh, in inch inche,"
    "ft foot feet, yd yard, mi mile mph, mg milligram, g gram, kg kilogram, lb pound, oz ounce, ml milliliter,"
    "l liter litre, gallon, s sec second, min minute, h hr hour mph kph kmh, day, week, month, year, dollar, cent,"
    "degree, rad radian"
)
_UNITS = [set(group.split()) for group in _SPELLINGS.split(",")]
# Like a unit, these words may go unsaid, but two that are said must agree.
_SENSE = re.compile(
    r"(?<![a-z\\])(?:[ap]\.?m|b\.?c|a\.?d|(?:north|south)?-?(?:east|west)|north|south|left|right"
    r"|(?:counter|anti)?-?clockwise|(?:in|de)crease|profit|loss)\b"
)


def split_unit(text: str) -> tuple[str, str, str]:
    """Return the value, the unit that is marked as text, and the unit in bare letters, which might be variables."""
    marked = ""
    for _ in range(3):  # A unit may have several parts, as in \text{km}/\text{h}.
        if not (unit := _TEXT_UNIT.search(text)) or not _follows_number(text, unit):
            break
        text, marked = text[: unit.start()].rstrip(), unit[0].replace(r"\text", " ") + marked
    text = plain(text)
    if (unit := _BARE_UNIT.search(text)) and _follows_number(text, unit) and not _is_variables(text, unit):
        return text[: unit.start()].rstrip(), marked, unit[0]
    return text, marked, ""


def plain(text: str) -> str:
    return " ".join(_TEXT_GROUP.sub(r" \1 ", text).split()).rstrip(". ")


def letters(text: str) -> set[str]:
    """Return the letters outside LaTeX's commands and the exponent of `1e5`."""
    return set(re.findall("[A-Za-z]", re.sub(r"\\[A-Za-z]+|(?<=\d)[eE](?=[+-]?\d)", "", text)))


def disagree(unit: str, gold_unit: str) -> bool:
    """Say whether both units are stated and differ, as `cm` and `miles` or `north` and `south` do."""
    for stated in (_known_units, _powers, _senses):
        ours, theirs = stated(unit.lower()), stated(gold_unit.lower())
        if not (ours <= theirs or theirs <= ours):
            return True
    return False


def _known_units(text: str) -> set[int]:
    # "in all" is no length, and "per hour" alone leaves the unit unsaid.
    words = re.findall("[a-z]+", re.sub(r"\bin [a-z].*|[ap]\.m|^\W*(?:per|an?|each) .*", "", text))
    forms = {form for word in words for form in (word, word.removesuffix("s") if len(word) > 2 else word)}
    return {number for number, spellings in enumerate(_UNITS) if forms & spellings}


def _powers(text: str) -> set[str]:
    """Find the powers of the unit: 2 for an area, and 3 for a volume."""
    words = {"sq": "2", "square": "2", "cu": "3", "cubic": "3"}
    return {power or words[word] for power, word in re.findall(r"\^\{?([23])|\b(square|sq|cubic|cu)\b", text)}


def _senses(text: str) -> set[str]:
    return {re.sub("[.-]", "", word).replace("anti", "counter") for word in _SENSE.findall(text)}


def _follows_number(text: str, unit: re.Match[str]) -> bool:
    return not QUALIFIER.search(unit[0].replace(r"\text", "")) and bool(re.search(r"\d|\\pi", text[: unit.start()]))


def _is_variables(text: str, unit: re.Match[str]) -> bool:
    value, first = text[: unit.start()].rpartition("=")[2], re.findall("[A-Za-z]+", unit[0])[0]
    if letters(value):  # `m+2km` has no unit, but `2x+3 dollars` has one.
        return len(first) < 4 or bool(PRODUCT.fullmatch(first)) or set(first) <= letters(value)
    if not re.fullmatch(_SHORT_UNITS, first):
        return bool(PRODUCT.fullmatch(first))
    # A weight is written `5mg`, and a force `\frac{1}{2}mg`.
    return (
        first == "mg" and value.endswith("}") or not unit[0].startswith(" ") and bool(re.search(r"[\d}] ?[+-]", value))
    )
