"""Read plain numbers and times of day exactly."""

import re
from fractions import Fraction
from typing import NamedTuple

# This relative tolerance is that of the published scores on Minerva's science problems.
TOLERANCE = Fraction(1, 10_000)
ABOUT = r"\approx "  # This prefix tells the algebra worker to compare a gold with that tolerance.
UNSIGNED = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+)(?:\.\d+)?|\.\d+"
_DECIMAL = re.compile(rf"({UNSIGNED})(?:[eE]([+-]?\d{{1,3}})| ?(?:\\times|\\cdot|\*) ?10\^\{{([+-]?\d{{1,3}})\}})?")
_FRACTION = re.compile(rf"(?:(\d+) ?)?\\frac ?\{{ ?(-?(?:{UNSIGNED})) ?\}} ?\{{ ?(-?(?:{UNSIGNED})) ?\}}")
_SLASH = re.compile(rf"(?:(\d+) )?({UNSIGNED}) ?/ ?(-?(?:{UNSIGNED}))")
_LONG_DECIMAL = re.compile(r"\.(\d{6,})(?:(?:[eE]| ?(?:\\times|\\cdot|\*) ?10\^\{)-(\d{1,3}))?")
_REPEATING = [
    re.compile(rf"(?<![\d.])(?<!\d,)(\d*)\.{digits}")
    for digits in (
        r"(\d*) ?\\(?:overline|bar) ?(\{ ?\d+ ?\}|\d)",
        r"(\d*) ?(\\dot ?\{?\d\}?(?: ?\d* ?\\dot ?\{?\d\}?)?)",
        r"(\d*?)((?:\d[\u0305\u0304])+)",
        r"()\((\d+)\)",  # The bracket must follow the point, since 0.5(6) is a product.
        r"()(\d{1,9}?)\3+ ?\\dots",
        r"(\d{1,4}?)(\d{1,9}?)\3{2,} ?\\dots",  # Digits must come three times, or e = 2.718281828... would repeat.
    )
]
_TIME = re.compile(
    r"(?<![\d:.])([01]?\d|2[0-4])(?:(?: ?: ?([0-5]\d))(?: ?: ?([0-5]\d))?)?(?: ?([ap])\.?m\b\.?)?(?![\d:])"
)


def value(text: str) -> Fraction | None:
    """Return the exact value of an integer, a decimal, scientific notation, a fraction or a mixed number."""
    sign = -1 if text.startswith("-") else 1
    text = text[1:].lstrip() if text.startswith(("-", "+")) else text
    try:
        if match := _DECIMAL.fullmatch(text):
            return sign * _fraction(f"{match[1]}e{match[2] or match[3] or 0}")
        if match := _FRACTION.fullmatch(text) or _SLASH.fullmatch(text):
            if not match[1]:
                return sign * _fraction(match[2]) / _fraction(match[3])
            if 0 <= int(match[2]) < int(match[3]):  # Any other number before a fraction multiplies it.
                return sign * (int(match[1]) + Fraction(int(match[2]), int(match[3])))
    except (ValueError, ZeroDivisionError):
        pass
    return None


def _fraction(decimal: str) -> Fraction:
    return Fraction(decimal.replace(",", "").replace(" ", ""))


def slack(answer: str, gold: str) -> Fraction:
    """Return the gap that rounding explains: the last place of a decimal that has six or more, down to 1e-12."""
    places = [min(len(digits), 12) + int(shift or 0) for digits, shift in _LONG_DECIMAL.findall(f"{answer} {gold}")]
    return min(Fraction(1, 10 ** min(places)), Fraction(500_001, 10**12)) if places else Fraction(0)


def rounds_to(gap: Fraction, gold_value: Fraction, slack: Fraction) -> bool:
    """Say whether rounding explains the gap: 0.333333 is a third, but 0.33 is not, and no tiny number is 0."""
    return abs(gap) < slack and abs(gap) <= TOLERANCE * abs(gold_value)


def is_measured(gold: str) -> bool:
    """Say whether the gold is a short decimal that may be rounded. 27.0 is whole, and `slack` serves long ones."""
    match = _DECIMAL.fullmatch(gold.lstrip("+- "))
    if not match or not 0 < len(places := match[1].partition(".")[2]) < 6:
        return False
    return bool(int(places) or match[2] or match[3])


def is_near(found: Fraction, gold: str, gold_value: Fraction) -> bool:
    """Say whether a number is within 0.01% of a measured gold. A whole number never matches a fractional gold.

    From 100 on, 0.01% is a cent or more, so a number without an exponent must also round to the gold.
    """
    match = _DECIMAL.fullmatch(gold.lstrip("+- "))
    if match and not (match[2] or match[3]):
        last_digit = Fraction(1, 10 ** len(match[1].partition(".")[2]))
        if abs(gold_value) >= 100 and abs(found - gold_value) > last_digit / 2:
            return False
    is_whole = found.denominator == 1 and gold_value.denominator > 1
    return not is_whole and abs(found - gold_value) <= TOLERANCE * abs(gold_value)


def with_fractions(text: str) -> str:
    """Write repeating decimals as fractions: `0.1\\overline{6}` and `0.1666\\dots` become `\\frac{1}{6}`."""

    def fraction(match: re.Match[str]) -> str:
        fixed, period = match[1] + match[2], re.sub(r"\D", "", match[3])
        exact = (int(fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(match[2])
        return rf"\frac{{{exact.numerator}}}{{{exact.denominator}}}"

    if "." in text:
        for pattern in _REPEATING:
            text = pattern.sub(fraction, text)
    return text


class Time(NamedTuple):
    clock: tuple[int, int, int]  # These are the hours, minutes and seconds as written.
    hour: int | None  # This is the hour out of 24, where a.m. or p.m. is stated.
    words: str  # These words stand around the time.

    def matches(self, other: "Time") -> bool:
        """Compare two times, whose a.m. or p.m. may go unsaid: 4:30 p.m. is both 4:30 and 16:30."""
        if self.clock[1:] != other.clock[1:]:
            return False
        if self.hour is not None and other.hour is not None:
            return self.hour == other.hour
        return self.clock[0] in (other.clock[0], other.hour) or self.hour == other.clock[0]


def time_of_day(text: str) -> Time | None:
    """Read the time in `4:30`, `4 p.m.` or `at 16:30:05`."""
    match = _TIME.search(text.lower())
    if match is None or not (match[2] or match[4]):
        return None
    words = f"{match.string[: match.start()]} {match.string[match.end() :]}".strip()
    if not re.fullmatch(r"[a-z ,']*", words):
        return None
    hour = int(match[1]) % 12 + 12 * (match[4] == "p") if match[4] else None
    return Time((int(match[1]), int(match[2] or 0), int(match[3] or 0)), hour, words)
