import json
import sys
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rewards import ANSWER_MODES, extract_answer, is_correct, last_boxed
from rewards.errors import UserError
from rewards.maths.equivalence import compare


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"so $\boxed{\frac{1}{2}}$.", r"\frac{1}{2}"),
        (r"\boxed{3} is a guess. On checking, we get \boxed{4}", "4"),
        (r"\boxed{3} and then \boxed{\frac{1}{", "3"),
        (r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        (r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        (r"$\boxed 2$", "2"),
        (r"\fbox{7}", "7"),
        (r"\boxed{\boxed{7}}", "7"),
        (r"\boxed{7} \boxed{7}", "7"),
        (r"\boxed{7}. The answer is 8", "7"),
        (r"\boxed{}", None),
        ("3 + 4 = 7\n#### 7", "7"),
        ("#### 18 dollars", "18 dollars"),
        ("#### Step 2: add 5", None),
        ("#### 2. Add the eggs\nWe have 5", None),
        ("The answer is 7.\n#### Check\n3 + 4", "7"),
        ("#### Final Answer\n42", "42"),
        ("The answer is: 3.5. That took 2 steps.", "3.5"),
        ("The final answer is $x+1$. I hope it is correct.", "$x+1$"),
        ("**Answer:** 12", "12"),
        ("The\u00a0answer\u00a0is\u202f12", "12"),
        ("**Final Answer**: **12**", "12"),
        ("The answer is\n\\[\n\\frac{1}{2}\n\\]", r"\frac{1}{2}"),
        ("<think>2</think><answer>5</answer>", "5"),
        ("The answer is 5. So the answer is correct.", "5"),
        ("9 * 2 = 18\nA: 18", "18"),
        ("A: 18\nB: 20\nLet us think", None),
        ("We have 3 + 4 = 7 and then", None),
        ("The answer is", None),
        ("", None),
    ],
)
def test_marked(text, expected):
    assert extract_answer(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3 + 4 = 7.", "7"),
        ("10-3", "3"),
        ("it is -3", "-3"),
        ("it costs $1,250.50 in all", "1,250.50"),
        ("1,2,3", "3"),
        ("about 3/4 of it", "3/4"),
        (r"so \frac{3}{4}", r"\frac{3}{4}"),
        ("5 apples or 6 apples", "5 or 6"),
        ("none", None),
    ],
)
def test_last_number(text, expected):
    assert extract_answer(text, "last_number") == expected


def test_boxed_mode_ignores_markers_and_an_unknown_mode_is_refused():
    assert extract_answer("The answer is 5", "boxed") is None
    assert last_boxed(r"\boxed{1} or \boxed{2}") == "2"
    with pytest.raises(UserError, match="last_number"):
        extract_answer("5", "last")


SETTLED_RIGHT = [
    *[("25", "025"), ("27", "27.0"), ("1000", "1,000"), ("1 000", "1000"), ("10080", r"10,\!080"), ("1{,}000", "1000")],
    *[("0.5", "1/2"), (r"\dfrac12", "0.5"), ("1.8", r"1\frac{4}{5}"), ("1 1/2", "1.5"), ("1½", "1.5"), ("−3", "-3")],
    *[("0.333333", r"\frac{1}{3}"), ("1e-7", "0.0000001"), ("0.3", "0.30000000000000004"), ("x = 5", "5")],
    *[(r"50\%", "50"), ("50", r"50\%"), ("12.5%", r"12.5 \text{ percent}"), (r"\$18.90", "18.9"), ("90°", r"90^\circ")],
    *[
        (r"5 \text{ cm}^2", "5"),
        ("864", r"864 \mbox{ inches}^2"),
        ("18 eggs per day", "18"),
        ("5cm", "5"),
        ("5 m", "5"),
    ],
    *[(r"60\,\mathrm{km}/\mathrm{h}", "60"), (r"\text{5 apples}", "5"), (r"\frac{1}{3} \approx 0.33", "1/3")],
    *[("52_{8}", "52_8"), ("52", "52_8"), ("52 base 8", "52_8"), ("NA", "NA"), ("East", r"\text{east}")],
    *[(r"\text{(E) Hyperbola}", r"\text{(E)}"), ("E", r"\text{(E)}"), (r"\textbf{(C)}\ 12", "C"), ("B. 7", "B")],
    *[("(E) Hyperbola", "hyperbola"), ("Hyperbola", "(E) Hyperbola"), ("(C) 12", "12"), ("she has 5 left", "5")],
]
SETTLED_WRONG = [
    *[("26", "025"), ("0.33", "1/3"), ("0.000067", ".0000672"), ("0", "0.0000001"), ("-3", "3"), ("1 1/2", "11/2")],
    *[
        ("52_9", "52_8"),
        ("42", "52_8"),
        ("seat", r"\text{east}"),
        ("(D) Hyperbola", "(E)"),
        ("3 4", "7"),
        ("3 4", "34"),
    ],
    *[("5, 6", "5"), (r"50\%", "0.5"), ("12345678901234567891", "12345678901234567890"), ("unknown", "5")],
]


@pytest.mark.parametrize(("answer", "gold"), SETTLED_RIGHT + SETTLED_WRONG)
def test_plain_answers_are_settled_without_sympy(answer, gold):
    assert compare(answer, gold) is ((answer, gold) in SETTLED_RIGHT)


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("(x+1)^2", "x^2+2x+1", True),
        (r"\frac{1}{\sqrt{3}}", r"\frac{\sqrt{3}}{3}", True),
        (r"2\sqrt{2} \text{ cm}", r"\sqrt8", True),
        (r"x = 1 \text{ or } x = -2", "-2,1", True),
        ("x > 2", r"(2,\infty)", True),
        ("10^3", "1,000", True),
        ("4π", r"4\pi", True),
        ("1.414214", r"\sqrt{2}", True),
        (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", True),
        ("2^{1009}+1", "2^{1009}", False),
        ("2^{-99}", "2^{-100}", False),
        ("0.0", "10^{-9}", False),
        ("(2,1)", "(1,2)", False),
        ("(3,4)", "(3,4]", False),
        ("2", "2k", False),
        ("2", "2 n", False),
        ("2", "2 xyz", False),
        ("2", r"2\mathrm{i}", False),
        (r"5 \text{ million}", "5", False),
        ("5 squared", "5", False),
        (r"\frac{1}{0}", "0", False),
    ],
)
def test_algebra(answer, gold, expected):
    assert is_correct(rf"\boxed{{{answer}}}", gold) is expected


@pytest.mark.parametrize(
    "hedge",
    [
        r"\boxed{@ \text{ or } #}",
        r"\boxed{@ \text{ or #}}",
        r"\boxed{@ \text{ or } \frac{#}{1}}",
        r"\boxed{@ \text{ (maybe #)}}",
        r"\boxed{@ \text{ cm or # cm}}",
        r"\boxed{@, #}",
        r"\boxed{@ #}",
        r"\boxed{@ \\ #}",
        r"\boxed{(A) @ (B) #}",
        r"\boxed{@} or \boxed{#}",
        r"$\boxed{@}$, $\boxed{#}$",
        "\\[\\boxed{@}\\]\n\\[\\boxed{#}\\]",
        r"\boxed{@}, or it might be \boxed{#}",
        r"$\boxed{@}$ or #",
        "The answer is @ or #.",
        "The answer is @. Or maybe #.",
        "The answer is either $@$ or $#$",
        "The answer is between @ and #",
        "The answer is not @",
        "The answer is at least @",
        "Answer: @, #",
    ],
)
def test_a_hedge_is_wrong_whichever_side_the_gold_is_on(hedge):
    completion = hedge.replace("@", "5").replace("#", "6")
    assert not is_correct(completion, "5")
    assert not is_correct(completion, "6")


@pytest.mark.parametrize("hedge", ["(A) or (B)", "A, B", "(A) (B)", "(A) circle, (B) ellipse", "A or B", "A) B", "AB"])
def test_a_hedge_between_choices_is_wrong(hedge):
    assert not any(is_correct(rf"\boxed{{{hedge}}}", gold) for gold in (r"\text{(A)}", "B"))


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        (r"2\mathbf{a}", r"2\mathbf{b}", False),
        (r"2\mathbf{v}", "2", False),
        (r"\mathbf{b}+2\mathbf{a}", r"2\mathbf{a}+\mathbf{b}", True),
        (r"4:30 \text{ p.m.}", r"4:30 \text{ a.m.}", False),
        ("4:30 PM", r"4:30 \text{ p.m.}", True),
        (r"30 \text{ north}", r"30 \text{ south}", False),
        ("30", r"30 \text{ south}", True),
        ("2 dozen", "2", False),
    ],
)
def test_what_looks_like_a_unit_but_carries_meaning_is_kept(answer, gold, expected):
    assert is_correct(rf"\boxed{{{answer}}}", gold) == expected


def test_listed_boxes_answer_a_gold_with_several_parts_but_not_a_pair():
    assert is_correct(r"The roots are $\boxed{1}$ and $\boxed{-2}$.", "-2, 1")
    assert not is_correct(r"\boxed{1} or \boxed{2}", "(1, 2)")


@pytest.mark.parametrize("gold", [r"So it is $\boxed{72}$.", "48 + 24 = 72\n#### 72", "Add.\nThe answer is: 72", 72])
def test_a_gold_may_be_a_worked_solution(gold):
    assert is_correct(r"\boxed{72}", gold)


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(-(10**9), 10**9), st.integers(1, 999), st.integers(1, 9), st.integers(-1, 1))
def test_fractions_agree_with_exact_arithmetic(top, bottom, scale, slip):
    expected = Fraction(top * scale + slip, bottom * scale) == Fraction(top, bottom)
    assert compare(rf"\frac{{{top * scale + slip}}}{{{bottom * scale}}}", f"{top}/{bottom}") is expected


PIECES = [
    r"\boxed{",
    "}",
    "{",
    "\\",
    "answer is ",
    "#### ",
    "\nA:",
    "$",
    " ",
    "1",
    ",000",
    ".",
    " or ",
    "(A)",
    r"\text{",
]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=12).map("".join), st.sampled_from(ANSWER_MODES))
def test_no_text_raises(text, mode):
    answer = extract_answer(text, mode)
    assert answer is None or 0 < len(answer) <= 2000
    assert isinstance(compare(text, "5"), bool | tuple)
    assert isinstance(compare("5", text), bool | tuple)


@pytest.mark.parametrize("piece", [r"\boxed{", r"\boxed{1} ", "answer is ", "#### Step "])
def test_work_on_repetitive_text_grows_no_faster_than_its_length(piece):
    def calls(repeats):
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            extract_answer(piece * repeats + "}" * repeats)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(4000) <= 4.1 * calls(1000)


def test_an_answer_past_the_limit_is_no_answer_and_such_a_gold_is_refused():
    assert extract_answer(r"\boxed{" + "1" * 2001 + "}") is None
    assert extract_answer("The answer is " + "1" * 9000) is None
    with pytest.raises(UserError, match="2,000"):
        is_correct(r"\boxed{1}", "1" * 2001)


def rows(folder, name):
    with (folder / f"{name}.jsonl").open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def test_math500_reference_solutions_are_accepted(test_data):
    assert [row["answer"] for row in rows(test_data, "math500") if not is_correct(row["solution"], row["answer"])] == []


def test_math500_solutions_fail_against_other_golds(test_data):
    problems = rows(test_data, "math500")
    pairs = [(a, b) for a, b in zip(problems, problems[1:], strict=False) if a["answer"] != b["answer"]]
    assert sum(is_correct(a["solution"], b["answer"]) for a, b in pairs) <= 0.01 * len(pairs)


@pytest.mark.parametrize(("name", "marker"), [("graded_math", r"\boxed"), ("graded_gsm8k", "")])
def test_agreement_with_published_verdicts(test_data, name, marker):
    graded = [row for row in rows(test_data, name) if marker in row["completion"]]
    agreed = [is_correct(r["completion"], r["gold"]) == r.get("model_label", r["published_correct"]) for r in graded]
    assert len(agreed) > 1000 and sum(agreed) >= 0.99 * len(agreed)
