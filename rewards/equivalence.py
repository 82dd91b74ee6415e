"""Compare an answer with a gold. Numbers, words, choices and bases are settled here, in microseconds."""

import re
from fractions import Fraction

from rewards.normalise import QUALIFIER, normalise

_UNSIGNED = r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+|\d+)(?:\.\d+)?|\.\d+"
_DECIMAL = re.compile(rf"(?:{_UNSIGNED})(?:[eE][+-]?\d{{1,3}})?")
_FRACTION = re.compile(rf"(?:(\d+) ?)?\\frac ?\{{ ?(-?(?:{_UNSIGNED})) ?\}} ?\{{ ?(-?(?:{_UNSIGNED})) ?\}}")
_SLASH = re.compile(rf"(?:(\d+) )?({_UNSIGNED}) ?/ ?(-?(?:{_UNSIGNED}))")
_BASE = re.compile(r"\(? ?(-?\d[\dA-F.]*|[A-F][\dA-F]+) ?\)? ?(?:_ ?\{? ?|\(?(?:in )?base[ -])(\d+) ?[})]?")
_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-J])(?:[.:)]|$))(?: (?![-+*/^=] )(.+))?")
_ANOTHER_CHOICE = re.compile(r"\b(?:or|and|not)\b|\([A-J]\)|\b[A-J][.:)]|^\W*[A-J](?:\W+[A-J])*\W*$|^[,;/]")
_WORDS = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]{2,})*")
_SENTENCE = re.compile(rf"((?:[A-Za-z][A-Za-z']*[,:]? )+)\**(-?(?:{_UNSIGNED}))\**((?:,? [A-Za-z][A-Za-z'-]+)*)")
_ONE_LETTER_UNIT = re.compile(rf"(-?(?:{_UNSIGNED})) [mgshL](?:\^\{{?[23]\}}?)?")
# Like a unit these may go unsaid, but two that are said must agree.
_SENSE = re.compile(r"(?<![a-z\\])(?:[ap]\.?m|north|south|east|west)\b")
_ONE_TUPLE = re.compile(r"\([^()]*\)")
_LOOSE_SPACE = re.compile(r"(?<!\d) | (?!\d)")


def compare(answer: str, gold: str) -> bool | tuple[str, str]:
    """The verdict or, when it takes algebra, the two LaTeX expressions to hand to SymPy."""
    if answer == gold:
        return True
    senses = [{word.replace(".", "") for word in _SENSE.findall(text.lower())} for text in (answer, gold)]
    if all(senses) and senses[0] != senses[1]:
        return False
    return _compare(normalise(answer), normalise(gold))


def _compare(answer: str, gold: str) -> bool | tuple[str, str]:
    if not answer or not gold:
        return False
    if _LOOSE_SPACE.sub("", answer) == _LOOSE_SPACE.sub("", gold):
        return True

    letter, text = _choice(answer)
    gold_letter, gold_text = _choice(gold)
    if letter and gold_letter:
        return letter == gold_letter
    if letter and text:
        answer = text
    elif gold_letter and gold_text:
        gold = gold_text
    elif gold_letter and (letter := answer.upper()) in "ABCDEFGHIJ":
        return letter == gold_letter

    # The base may go unsaid, as when the problem names it, but two that are said must agree.
    based, gold_based = _BASE.fullmatch(answer), _BASE.fullmatch(gold)
    if based or gold_based:
        if based and gold_based and int(based[2]) != int(gold_based[2]):
            return False
        return (based[1] if based else answer.split("=")[-1].strip()) == (gold_based[1] if gold_based else gold)

    gold_value = _value(gold)
    if gold_value is not None:
        answer = _stated_number(answer)
        if (value := _value(answer)) is not None:
            return value == gold_value or _rounds_to(answer, gold, value, gold_value)
        if re.fullmatch(r"[\d ,.]+|\D*", answer) and not re.search(r"\\|\b[ei]\b|[/-]", answer):
            return False  # several numbers, or none
    if _WORDS.fullmatch(answer) and _WORDS.fullmatch(gold) and max(len(answer), len(gold)) > 3:
        return answer.casefold() == gold.casefold()  # as products of variables, "east" would equal "seat"
    if " or " in answer and _ONE_TUPLE.fullmatch(gold) and not re.search(r"[<>]|\\[lg]e", answer):
        return False  # math-verify takes the set {1, 2} for the pair (1, 2)
    return _as_latex(answer), _as_latex(gold)


def _choice(text: str) -> tuple[str | None, str | None]:
    """`(E) Hyperbola` gives the letter and its text."""
    match = _CHOICE.fullmatch(text)
    if match is None or (match[3] and (match[1] or "").islower() and not _WORDS.fullmatch(match[3])):
        return None, None
    if match[3] and _ANOTHER_CHOICE.search(match[3]):
        return None, None
    return (match[1] or match[2]).upper(), match[3]


def _stated_number(answer: str) -> str:
    """The number in `x = 5`, `5 m` or `she has 5 left`; otherwise the answer as it is."""
    answer = re.sub(r"^[A-Za-z] ?= ?(?=[^=]*$)", "", answer)
    if match := _ONE_LETTER_UNIT.fullmatch(answer):
        return match[1]
    match = _SENTENCE.fullmatch(answer)
    if match and re.search(r"[A-Za-z]{3}", match[1]) and not QUALIFIER.search(match[1] + match[3]):
        return match[2]
    return answer


def _value(text: str) -> Fraction | None:
    """The exact value of an integer, a decimal, a fraction or a mixed number."""
    sign = -1 if text.startswith("-") else 1
    text = text[1:].lstrip() if text.startswith(("-", "+")) else text
    try:
        if _DECIMAL.fullmatch(text):
            return sign * _fraction(text)
        if match := _FRACTION.fullmatch(text) or _SLASH.fullmatch(text):
            return sign * (int(match[1] or 0) + _fraction(match[2]) / _fraction(match[3]))
    except (ValueError, ZeroDivisionError):
        pass
    return None


def _fraction(decimal: str) -> Fraction:
    return Fraction(decimal.replace(",", "").replace(" ", ""))


def _rounds_to(answer: str, gold: str, value: Fraction, gold_value: Fraction) -> bool:
    """0.333333 is a third and 0.33 is not. The relative bound keeps tiny numbers apart from each other and from 0."""
    gap = abs(value - gold_value)
    return bool(re.search(r"\.\d{6}", f"{answer} {gold}")) and gap * 2_000_000 <= 1 and gap * 10_000 <= abs(gold_value)


def _as_latex(text: str) -> str:
    """Spell a plain number so that the LaTeX parser reads it as `_value` does, and not as a list or a product."""
    value = _value(text)
    if value is None or re.fullmatch(r"-?\d*\.\d+", text):
        return text
    return str(value.numerator) if value.denominator == 1 else rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
