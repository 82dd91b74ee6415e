"""Compare an answer with a gold. Numbers, times, words, choices and bases are settled here, in microseconds."""

import re
from functools import lru_cache
from math import gcd

from rewards.maths.normalise import tidy, without_labels
from rewards.maths.units import PRODUCT, QUALIFIER, disagree, letters, plain, split_unit
from rewards.maths.values import ABOUT, UNSIGNED, is_measured, is_near, rounds_to, slack, time_of_day, value

_BASE = re.compile(r"\(? ?(-?\d[\dA-F.]*|[A-F][\dA-F]+) ?\)? ?(?:_ ?\{? ?|\(?(?:in )?base[ -])(\d+) ?[})]?")
_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-J])(?:[.:)]|$))(?: (?![-+*/^=] )(.+))?")
_ANOTHER_CHOICE = re.compile(r"\b(?:or|and|not)\b|\([A-J]\)|\b[A-J][.:)]|^\W*[A-J](?:\W+[A-J])*\W*$|^[,;/]")
_WORDS = re.compile(r"[^\W\d_]+(?:[ '-][^\W\d_]{2,})*")
_TEXT_WORD = re.compile(r"\\text(?:bf)?\{ ?[A-Za-z]{2,} ?\}")
_COMPOUND = re.compile(r"\d+(?: ?[A-Za-z]+[.,]? \d[\d.]*)+(?: ?[A-Za-z]+)?|\d+/\d+/\d{2,4}|\d{4}-\d\d-\d\d")
_SENTENCE = re.compile(rf"((?:[A-Za-z][A-Za-z']*[,:]? )+)\**(-?(?:{UNSIGNED}))\**((?:,? [A-Za-z][A-Za-z'-]+)*)")
_ONE_LETTER_UNIT = re.compile(rf"(-?(?:{UNSIGNED})) ([mgshL])(?:\^\{{?[23]\}}?)?")
_ONE_TUPLE = re.compile(r"\([^()]*\)")
_NEXT_ITEM = re.compile(r"(?<=\d)[ \r]*\n\s*(?=-?\d|[A-Za-z] ?=)")  # Joined by a space, 5 and -3 would be 2.
# A label, or an e that may be Euler's number, is read in the light of the other answer.
_IN_CONTEXT = re.compile(r"=|\\in\b|\\approx|^[-+ ]*[\d., ]+e[+-]?\d+$")
_LOOSE_SPACE = re.compile(r"(?<!\d) | (?!\d)")


def compare(answer: str, gold: str, tolerant: bool = False) -> bool | tuple[str, str]:
    """Return the verdict or, when that takes algebra, the two LaTeX expressions to hand to SymPy.

    If `tolerant`, a decimal gold may have been rounded. Maj@k compares two answers, and so allows no such tolerance.
    """
    if answer == gold:
        return True
    if "\n" in answer and "\n" in gold and "\\" not in gold:
        lines, gold_lines = _lines(answer), _lines(gold)
        if len(gold_lines) > 1:
            return len(lines) == len(gold_lines) and all(same is True for same in map(compare, lines, gold_lines))
    if "\n" in answer and "\n" not in gold and answer.split() != gold.split():
        answer = _NEXT_ITEM.sub(", ", answer)
    is_text = bool(_TEXT_WORD.fullmatch(answer) or _TEXT_WORD.fullmatch(gold))
    (whole, answer, marked, bare), (gold_whole, gold, gold_marked, gold_bare) = _read(answer), _read(gold)
    if (verdict := _same_time(whole, gold_whole)) is not None:
        return verdict
    if whole.isalpha() and gold_whole.isalpha() and (is_text or _is_sequence(whole) and _is_sequence(gold_whole)):
        return whole.casefold() == gold_whole.casefold()
    if _is_compound(whole) and _is_compound(gold_whole) and _parts(whole) != _parts(gold_whole):
        return False
    # The km of `2km` is a product where the other side has those variables.
    if bare and letters(bare) <= letters(gold) and not _SENTENCE.fullmatch(gold):
        answer += bare
    elif gold_bare and letters(gold_bare) <= letters(answer) and not _SENTENCE.fullmatch(answer):
        gold += gold_bare
    elif (unit := marked + bare + _unit_in(answer)) and disagree(unit, gold_marked + gold_bare + _unit_in(gold)):
        return False
    return _compare(*without_labels(*without_labels(answer, gold)), tolerant)  # `AB = CD = 5` has two labels.


def standalone(answer: str) -> tuple[str, str] | None:
    """Return the answer's spelling and its LaTeX, or None if its reading may depend on what it is compared with.

    Two standalone answers are the same only if their spellings are equal, or their LaTeX means the same.
    """
    _, text, marked, bare = _read(answer)
    is_plain = text and not (marked or bare or "\n" in answer or _IN_CONTEXT.search(text)) and not time_of_day(text)
    if not is_plain or _CHOICE.fullmatch(text) or _BASE.fullmatch(text) or _stated_number(text) != text:
        return None
    return text.replace(" ", "").casefold(), _as_latex(text, "")


@lru_cache(maxsize=4096)  # A group's completions share their gold, and often their answer.
def _read(text: str) -> tuple[str, str, str, str]:
    """Return the whole tidied text, its value, its unit that is marked as text, and its unit in bare letters."""
    text = tidy(text)
    return plain(text), *split_unit(text)


def _compare(answer: str, gold: str, tolerant: bool) -> bool | tuple[str, str]:
    if not answer or not gold:
        return False
    if _LOOSE_SPACE.sub("", answer) == _LOOSE_SPACE.sub("", gold):
        return True

    letter, text = _choice(answer)
    gold_letter, gold_text = _choice(gold)
    if letter and gold_letter:
        return letter == gold_letter
    if letter and re.fullmatch("[a-e]", gold):  # Some sets give their choices in lower case.
        return letter == gold.upper()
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
        return (based[1] if based else answer) == (gold_based[1] if gold_based else gold)

    gold_value, tolerant = value(gold), tolerant and is_measured(gold)
    if gold_value is not None:
        answer = _stated_number(answer)
        if (found := value(answer)) is not None:
            is_rounded = rounds_to(found - gold_value, gold_value, slack(answer, gold))
            return found == gold_value or is_rounded or (tolerant and is_near(found, gold, gold_value))
        if re.fullmatch(r"[\d ,.]+|\D*", answer) and not re.search(r"\\|\b[ei]\b|[/-]", answer):
            return False  # The answer has several numbers, or none.
    if "no" in (answer.lower(), gold.lower()):
        return answer.lower() == gold.lower()
    if _is_word(answer) and _is_word(gold):
        if answer.casefold() == gold.casefold():
            return True
        if max(len(answer), len(gold)) > 3:
            return False  # As products of variables, "east" would equal "seat".
    if r"\dots" in answer + gold:
        return False  # The parser would skip the dots.
    if " or " in answer and _ONE_TUPLE.fullmatch(gold) and not re.search(r"[<>]|\\[lg]e", answer):
        return False  # A choice between 1 and 2 is not the pair (1, 2).
    return _as_latex(answer, gold), ABOUT * tolerant + _as_latex(gold, answer)


def _lines(text: str) -> list[str]:
    return [" ".join(line.split()) for line in text.splitlines() if line.strip(" \t`$")]


def _same_time(answer: str, gold: str) -> bool | None:
    """Compare times of day, or give None if neither side is one. As ratios, 4:30 and 2:15 would be equal."""
    if not re.search(r"\d ?(?::|[ap]\.?m\b)", f"{answer} {gold}", re.IGNORECASE):
        return None
    ours, theirs = time_of_day(answer), time_of_day(gold)
    if ours and theirs:
        unsaid = not (ours.words and theirs.words or QUALIFIER.search(ours.words + theirs.words))
        return ours.matches(theirs) and (unsaid or ours.words == theirs.words)
    if ours and ours.hour is not None and ":" in answer:
        return False
    # A ratio is given in its lowest terms, so a gold such as 9:24 is a time.
    reducible = theirs and gcd(*theirs.clock) > 1 and ":" not in answer
    if theirs and ":" in gold and (theirs.hour is not None or ":0" in gold or reducible):
        return theirs.clock[1:] == (0, 0) and answer == str(theirs.clock[0])
    return None


def _choice(text: str) -> tuple[str | None, str | None]:
    """Split a choice such as `(E) Hyperbola` into its letter and its text."""
    match = _CHOICE.fullmatch(text)
    if match is None or (match[3] and (match[1] or "").islower() and not _WORDS.fullmatch(match[3])):
        return None, None
    if match[3] and _ANOTHER_CHOICE.search(match[3]):
        return None, None
    return (match[1] or match[2]).upper(), match[3]


def _is_word(text: str) -> bool:
    """Tell words, whose case does not matter, from products of variables such as `Mg` or `GMm`."""
    variables = len(text) < 3 or PRODUCT.fullmatch(text) or len(text) < 6 and re.search("[a-z][A-Z]", text)
    return bool(_WORDS.fullmatch(text)) and not (variables and text.isascii())


def _is_sequence(text: str) -> bool:
    """Recognise letters whose order counts, as in `BDCA`, `HTH` or `XI`. A product never repeats a letter."""
    return len(set(text)) < len(text) or bool(re.fullmatch("[A-Z]{4,}|[IVX]{2,}", text))


def _is_compound(text: str) -> bool:
    """Recognise `2 hours 30 minutes`, `7 R 2` or a date, which the parser would multiply, divide or subtract."""
    return bool(_COMPOUND.fullmatch(text)) and not QUALIFIER.search(text)


def _parts(text: str) -> list[object]:
    return [value(number) for number in re.findall(r"\d+(?:\.\d+)?", text)]


def _unit_in(text: str) -> str:
    """Return the words that `split_unit` leaves and `_stated_number` drops."""
    if match := _ONE_LETTER_UNIT.fullmatch(text):
        return f" {match[2]}"
    return f" {match[3]}" if (match := _SENTENCE.fullmatch(text)) else ""


def _stated_number(answer: str) -> str:
    """Return the number in `5 m` or `she has 5 left`, and any other answer as it is."""
    if match := _ONE_LETTER_UNIT.fullmatch(answer):
        return match[1]
    match = _SENTENCE.fullmatch(answer)
    if match and re.search(r"[A-Za-z]{3}", match[1]) and not QUALIFIER.search(match[1] + match[3]):
        return answer if PRODUCT.fullmatch(match[1].strip()) else match[2]
    return answer


def _as_latex(text: str, other: str) -> str:
    """Spell a plain number so that the LaTeX parser reads it as `value` does, and not as a list or a product."""
    exact = value(text)
    if exact is None or slack(text, "") and not re.search("[, ]", text) or "e" in text and "e" in letters(other):
        return text  # A long decimal's places say how it was rounded. Beside 2e, the e of 2e-1 is Euler's number.
    return str(exact.numerator) if exact.denominator == 1 else rf"\frac{{{exact.numerator}}}{{{exact.denominator}}}"
