"""Answers that look alike and differ, and answers that look different and agree."""

import pytest

from rewards import ANSWER_MODES, extract_answer, is_correct

# A line is an answer, == or !=, and a gold. After === or !== the verdict also holds with the two swapped.
KINDS = {
    "decoration, ordinals and powers of units": r"""
        5\text{ cm}^2 !== 5\text{ cm}^3
        5 square feet !== 5 cubic feet
        5\text{ cm}^2 === 5 square centimeters
        2,500\pi === 2500\pi
        (1,500\pi) !== 1500\pi
        5th == 5
        5^{\text{th}} == 5
        5th != 6
        \varnothing === \emptyset
        \phantom{5} != 5
        \color{red}{5} == 5
    """,
    "products and mixed numbers": r"""
        2(3) !== 5
        2(3) === 6
        (2)(3)(4) === 24
        -2\left(3\right) === -6
        2\left(\frac{1}{2}\right) === 1
        2(1/2) !== 2.5
        2\binom{4}{2} === 12
        \frac{4}{2}\frac{1}{3} === \frac23
        2\frac{-1}{2} === -1
        x+2(3) === x+6
        x+2(3) !== x+5
        (1\frac12, 2) === (1.5, 2)
        -1\frac12+x === x-1.5
        \log_2\frac{1}{8} === -3
        x^2\frac{1}{2} === 0.5x^2
        (3 4)+1 !== 13
        (3 4)+1 !== 8
        x(2) === 2x
        x(3)^2 === 9x
        x^2(3) === 3x^2
        \pi(3)^2 === 9\pi
        f(2) !== 2f
        2^{3}3^{2} === 72
    """,
    "scientific notation": r"""
        8.7\times10^{8} === 8.7e8
        8.7 \cdot 10^8 === 8.7E+08
        8.7 x 10^8 === 870,000,000
        8.7×10⁸ === 87\times 10^7
        6.02\times 10^{23} !== 6.02e22
        6.02\times 10^{23} !== 6.03e23
        1.6\times10^-19 \text{ C} === 1.6e-19
        1.6\times10^{-19} !== 1.7e-19
        \frac{1.6}{10^{19}} === 1.6e-19
        10^{-5} === 1e-5
        (1.5e3, 2e-05) === (1500, 0.00002)
        4.5e33 x === 45\cdot10^{32}x
        -1+2e === 2e-1
        10^{-20}\pi !== 10^{-21}\pi
        10^{-20}x !== 10^{-21}x
        e^{-100} !== 0
        10^{150}(1+\sqrt2)^2+1 !== 10^{150}(3+2\sqrt2)
        10^{150}(1+\sqrt2)^2 === 10^{150}(3+2\sqrt2)
        \sqrt{2}+10^{-30} !== \sqrt{2}
        1.0000001 !== 1
        1.0000001\times10^{-9} !== 1e-9
        1.234567e-9 !== 1.234599e-9
        3.3333333333333335e-05 === \frac{1}{30000}
        0.1234567 !== 0.1234568
        3.141593 === \pi
        3.14 !== \pi
        (0.333333, 2) === (\frac13, 2)
    """,
    "golds written as code": r"""
        -5./8 === -\frac58
        -5./8 !== -\frac57
        3.*x + 1. === 3x+1
        2.e-3 === 0.002
        np.arctan(2/5) === \arctan\frac25
        np.arctan(2/5) !== \arctan\frac52
        math.asin(0.5) === \frac{\pi}{6}
        np.sqrt(3)*np.pi/2. === \frac{\sqrt3\pi}{2}
        np.exp(-2) === e^{-2}
        np.log(8) === 3\ln 2
        np.log10(1000) === 3
        sympy.sqrt(8) === 2\sqrt2
        -np.inf === -\infty
    """,
    "values that a formula names": r"""
        V_1:V_2=8:27 === 8:27
        V_1:V_2=8:27 !== 27:8
        V_1:V_2=8:27 !== V_2:V_1=8:27
        \frac{BD}{DC}=\frac35 === 0.6
        \frac{B D}{D C}=\frac35 === \frac{BD}{DC}=0.6
        BD/DC=3 === 3
        |BD|:|DC|=3:5 === 3:5
        \frac{[ABD]}{[ADC]}=2 === 2
        \frac{S_{\triangle ABD}}{S_{\triangle ADC}}=2 === 2
        \frac{r_1}{r_2}=\sqrt3 === \sqrt3
        AB+CD=14 === 14
        PA\cdot PB=12 === 12
        AB^2=50 === 50
        \angle B+\angle C=110^\circ === 110
        \cos\angle BAC=\frac17 === \frac17
        x_1+x_2=5 !== 5
        \frac{x}{y}=2 !== 2
    """,
    "constants of integration": r"""
        \sin x+c === \sin x+C
        C+\ln|t| === \ln|t|+K
        e^x+C_1 === e^x+C
        x^3+\text{const} === x^3+C
        \frac{(x+1)^2}{2}+C === \frac{x^2}{2}+x+C
        \sin^2x+C === -\cos^2x+c
        t+ce^{-3t} === t+Ce^{-3t}
        c_1\cos t+c_2\sin t === C_1\cos t+C_2\sin t
        y=x^3+c === y=x^3+C
        x^3+C !== x^3
        x^3+C !== 2x^3+C
        x^3+C !== t^3+C
        x^3+c !== x^3+c+1
        ce^{t}+1 !== Ce^{t}
        a+b+c !== a+b+C
        ax+c !== ax+C
        ct !== Ct
        x+c^2 !== x+C^2
    """,
    "and is not or": r"""
        t\le0 \text{ and } t\ge4 !== (-\infty,0]\cup[4,\infty)
        t\le0 \text{ and } t\ge4 !== t\le0 \text{ or } t\ge4
        t\le0 \land t\ge4 !== t\le0 \lor t\ge4
        t\le0 \lor t\ge4 === (-\infty,0]\cup[4,\infty)
        t\le0, t\ge4 === (-\infty,0]\cup[4,\infty)
        t>0 \text{ and } t<4 === (0,4)
        t>0 \text{ or } t<4 !== (0,4)
        t>0 \text{ or } t<4 !== t>0 \text{ and } t<4
        a>0 \text{ and } b>0 !== a>0 \text{ or } b>0
        a=1 \text{ and } b=2 !== a=1 \text{ or } b=2
        t\ne1 \text{ and } t\ne2 !== t\ne1 \text{ or } t\ne2
        t=1 \text{ and } t=2 === t=2 \text{ or } t=1
        (-\infty,0]\cap[4,\infty) !== (-\infty,0]\cup[4,\infty)
    """,
    "decimal golds within 0.01%": r"""
        18.3417 == 18.34
        18.3419 != 18.34
        -18.339 == -18.34
        6.0221\times10^{23} == 6.022e23
        6.023\times10^{23} != 6.022e23
        3.30001e-14 == 3.3e-14
        0 != 3.3e-14
        5.2736 == 5.27355
        \sqrt{7} == 2.6458
        \sqrt{7} != 2.6461
        m=18.3417\text{ kg} == 18.34
        18.34 != 18.3417x
        2.6458 != \sqrt{7}
        100001 != 100000
        100001 != 100000.0
        4321.76 != 4321.75
        20000 != 20000.5
        23457.5 != 23456.75
        3210.6 != 3210.50
        1999.4 != 1999.5
        1999.52 == 1999.5
    """,
    "letter case": r"""
        R-r !== 0
        M/m !== 1
        Mm !== m^2
        GMm !== Gm^2
        Mgh !== mgh
        R !== r
        R+r === r+R
        \Omega-\omega !== 0
        a_N !== a_n
        I^2R !== -R
        I_1 !== I_2
        I^2R === RI^2
        x' !== x
        e^{T} !== e
        RaT !== rat
        E_1+\gamma^2 === \gamma\gamma+E_1
        dx+1 === xd+1
        Yes === yes
        NO === \text{no}
        Odd === odd
        on !== no
        \text{Up} === up
        \text{Myth} === myth
        Lynn === lynn
        B === b
        \text{(B)} === b
        B !== c
    """,
    "order": r"""
        ABCD !== DCBA
        HTH !== HHT
        XI !== IX
        \text{tea} !== eat
        AB === BA
        mgh === hgm
        2\text{ hours }30\text{ minutes} !== 3\text{ hours }20\text{ minutes}
        2\text{ hours }30\text{ minutes} === 2 hours 30 minutes
        7\text{ R }2 !== 2\text{ R }7
        2024-03-04 !== 2024-04-03
        3/4/2024 !== 6/8/2024
        1 \text{ and } 2 === 2 \text{ and } 1
    """,
    "equations": r"""
        x+y=7 !== 7
        2x=6 !== 6
        xy=6 !== 6
        xyz=8 !== 8
        x^2=4 !== 4
        \sin x=\frac12 !== \frac12
        |x|=3 !== 3
        \ln(x)=1 !== 1
        \sqrt{x}=2 !== 2
        x+y\approx 7 !== 7
        \frac{dy}{dx}=2x === 2x
        f^{-1}(x)=2x === 2x
        5=x === 5
        x_1\approx 5 == 5
        x=\pi\approx 3.14 == \pi
        x/y=2 !== 2
        2x+3y-1=0 !== 0
        x=2x+1 !== 2x+1
        2+2=5 !== 5
        x=5=6 !== 6
        x+y=52 !== 52_8
        x+y=7, x-y=1 !== 7, 1
        x^2<4 !== (-2,2)
        x^2+1=0 !== x^2+2=0
        y=2x+1 === 2x+1
        f(x)=2x === 2x
        a_{n} = 2^n === 2^n
        \theta=\frac{\pi}{2} === \pi/2
        AB=9 === 9
        AB=CD=9 == 9
        m\angle ABC=90^\circ === 90
        \text{Area} = 12 \text{ cm}^2 === 12
        x \approx 5 == 5
        2+3=5 == 5
        0.25 = 25\% == 25
        x=2+3=5 === 5
        x=2+3=5 === x=5
        5=x === x=5
        x=5 !== y=5
        y=2x+1 === 2x-y+1=0
        y=2x+1 !== 2x-y-1=0
        x+y=7 === 2y+2x=14
        xy=1 === y=\frac1x
        \frac{x^2}{4}+y^2=1 === x^2+4y^2=4
        x=1, y=2 === (1,2)
        y=1, x=2 !== (1,2)
        x=1, y=2 !== x=2, y=1
        x=1, y=2 === y=2, x=1
        (x,y)=(1,2) === (1,2)
        x_1=2, x_2=1 === 1,2
        x=\pm 1 === x=1 \text{ or } x=-1
        x=\frac{1\pm\sqrt5}{2} === \frac{1-\sqrt5}{2}, \frac{1+\sqrt5}{2}
    """,
    "names of quantities": r"""
        E[X]=3 === 3
        \mathbb{E}[X]=3 === 3
        \text{Var}(X)=3 === 3
        P(X=2)=\frac12 == 0.5
        P(A|B)=\frac12 === 0.5
        |AB|=5 === 5
        [ABC]=5 === 5
        \angle 1=60^\circ === 60
        \ell=5 === 5
        \Delta\theta=5 === 5
        \hat\theta=5 === 5
        x^*=5 === 5
        \mathrm{pH}=7 === 7
        \gcd(a,b)=7 === 7
        \lim_{x\to0}f(x)=7 === 7
        f(0.5)=4 === 4
        f(\frac12)=4 === 4
        f(g(x))=2x === 2x
        f^{\prime}(x)=2x === 2x
        A^{-1}=\begin{pmatrix}1&0\\0&2\end{pmatrix} === \begin{bmatrix}1&0\\0&2\end{bmatrix}
        3 x 4 = 12 == 12
        3 x 4 = 13 != 13
        x^{-1}=2 !== 2
        f(x+1)=2x !== 2x
        P(A)+P(B)=1 !== 1
        E[X]=3 !== E[Y]=3
    """,
    "times and ratios": r"""
        4:30\text{ p.m.} !== 2:15\text{ p.m.}
        4:30 !== 2:15
        4:30 \text{ PM} !== \frac{2}{15}
        \frac38 != 9:24
        5:00 !== 6:00
        04:30 === 4:30
        16:30 === 4:30 \text{ p.m.}
        16:30 !== 4:30
        4 \text{ p.m.} === 4:00\text{ PM}
        4\!:\!51\!:\!06 \text{ p.m.} === 4:51:06
        4:30 \text{ Monday} !== 4:30 \text{ Friday}
        \text{not } 4:30 != 4:30
        4:30 \text{ or } 5:30 != 4:30
        1:3:2 !== 1:2:3
        1:2:3 !== \frac16
        1:2:3 !== 1:6
        1:2:3 !== (1,2,3)
        2:4:6 === 1:2:3
        1:\frac12:\frac13 === 6:3:2
        x:y:z = 1:2:3 === 1:2:3
        a:b:c !== a:c:b
        2:4 === 1:2
        10:20 == 1:2
        1:2 === \frac12
        a+b:c !== a+\frac{b}{c}
    """,
    "degrees": r"""
        \sin30^\circ === \frac12
        \sin 30^\circ !== \sin 30
        \cos(60°) === 0.5
        2\sin^2 45^{\circ} === 1
        \sin 30^\circ \cos 60^\circ === \frac14
        \sin 30^\circ + 1 === 1.5
        \sin 30^\circ \cdot 4 === 2
        \tan(90^\circ-45^\circ) === 1
        \tan\frac{90^\circ}{2} === 1
        \sin 22.5^\circ === \sin\frac{\pi}{8}
        \sin 20^\circ === \cos 70^\circ
        \sin 20^\circ !== \cos 20^\circ
        sin(30°) === 1/2
        5°/\text{sec} == 5
        30^\circ, 60^\circ === 60, 30
    """,
    "complex numbers": r"""
        (1+i)^2 === 2i
        (1+i)^2 !== -2i
        i^2 === -1
        \frac{1}{i} === -i
        \frac{1}{1+i} === 0.5-0.5\mathrm{i}
        e^{i\pi} === -1
        |3+4i| === 5
        \sqrt{-4} === 2i
        (1, i) === (1, -1/i)
        1\pm i === 1-i, 1+i
        \sum_{i=1}^{3} i === 6
        \sqrt[3]{-8} === -2
    """,
    "repeating decimals": r"""
        0.\overline{3} === \frac13
        0.\overline{3} !== 0.3
        .\bar3 === 1/3
        -2.1\overline{6} === -\frac{13}{6}
        0.1\overline{6} !== 0.\overline{16}
        0.\dot{1}4285\dot{7} === \frac17
        0.(3) === \frac13
        0.5(6) === 3
        0.333... === \frac13
        0.1666\ldots === \frac16
        0.1212\dots === \frac{4}{33}
        0.\overline{9} === 1
        0.\overline{3}x === x/3
        1.4142135\ldots === \sqrt2
    """,
    "units": r"""
        m+2km !== m+2
        m+2km === m(1+2k)
        x+2cm !== x+2
        1+2km !== 3
        2km-m !== 2
        \frac12 mg !== \frac12
        \frac12 mg === \frac{mg}{2}
        2mg === 2gm
        2km == 2
        x = 2\sqrt{3} cm == \sqrt{12}
        2x+3 dollars == 3+2x
        5\text{ cm} !== 5\text{ km}
        5 m != 5 \text{ feet}
        5 \text{ hours} !== 5 minutes
        5 cm === 5 \text{ centimeters}
        60 mph === 60 \text{ miles per hour}
        \$5 \text{ per hour} === 5 \text{ dollars}
        5 in total == 5 \text{ feet}
        5 \text{ northeast} !== 5 \text{ northwest}
        20\% \text{ increase} !== 20\% \text{ decrease}
    """,
    "lists, sets and inequalities": r"""
        \{1,2\} !== (1,2)
        2,1 !== (1,2)
        1,2 === (1,2)
        \{2,1\} === 1,2
        \{5\} === 5
        1,2,2 !== 1,1,2
        1\frac12 \text{ or } \frac32 == 1.5
        (1_2, 3) !== (1_3, 3)
        1,2,3,\ldots !== 1,2,3
        (5,3] !== (7,2]
        (1,2),(3,4) === (3,4),(1,2)
        (1,2),(3,4) !== (2,1),(3,4)
        [0,\sqrt4) === [0,2)
        x\in[1,2] === 1\le x\le2
        1<x<2 === (1,2)
        1<x\le2 !== (1,2)
        2>x>1 === 1<x<2
        x>2 !== y>2
        x>y === y<x
        x>y !== x<y
        x<1 \text{ or } x>2 === (-\infty,1)\cup(2,\infty)
        (2,\infty)\cup(-\infty,1) === (-\infty,1)\cup(2,\infty)
        (-\infty,1]\cup(2,\infty) !== (-\infty,1)\cup(2,\infty)
        \mathbb{R} === (-\infty,\infty)
        \infty !== -\infty
        |x-10| !== 10-x
        \sqrt{x^2} !== x
        \sqrt{x^2} === |x|
        \ln(2x) === \ln 2+\ln x
        \sin 2x === 2\sin x\cos x
        sqrt(2*(1+3)) === 2**(3/2)
    """,
}


@pytest.mark.parametrize("kind", KINDS)
def test_verdicts(kind):
    wrong = []
    for line in KINDS[kind].strip().splitlines():
        [sign] = [sign for sign in ("==", "!=", "===", "!==") if f" {sign} " in line]
        left, right = line.strip().split(f" {sign} ")
        for answer, gold in [(left, right), (right, left)][: len(sign) - 1]:
            if is_correct(rf"\boxed{{{answer}}}", gold) != sign.startswith("="):
                wrong.append(f"{answer}   {sign}   {gold}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        (r"<think>maybe \boxed{4}, no</think> The answer is 5.", "5"),
        ("maybe \\boxed{4}, no\n</think>\nThe answer is 5.", "5"),
        (r"<think>\boxed{4}</think><answer>5</answer>", "5"),
        (r"<think>\boxed{4}</think> so <think>\boxed{3}</think> #### 5", "5"),
        (r"<reasoning>\boxed{4}</reasoning><answer>5</answer>", "5"),
        (r"[THINK]\boxed{4}[/THINK]Answer: 5", "5"),
        (r"\boxed{5} <think>or is it \boxed{4}", "5"),
        (r"<think>\boxed{4}</think>\boxed{5}</think>", "5"),
        (r"<think>maybe \boxed{4} <answer>5</answer>", "5"),
        ("<answer>1 2\n2 1</answer> Done.", "1 2\n2 1"),
        ("<answer>\n1 2\n2 1\n", "1 2\n2 1"),
        ("<answer>St. Louis</answer>", "St. Louis"),
        ("<answer>5</answer> or <answer>6</answer>", "5 or 6"),
        ("The answer is 0.333...", "0.333..."),
    ],
)
def test_the_answer_is_what_is_said_outside_the_thinking(completion, expected):
    assert extract_answer(completion) == expected


@pytest.mark.parametrize("mode", ANSWER_MODES)
@pytest.mark.parametrize("completion", [r"<think>\boxed{4}", r"<think>\boxed{4}</think> Unsure.", r"\boxed{4}</think>"])
def test_thinking_alone_is_no_answer(completion, mode):
    assert extract_answer(completion, mode) is None


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<|channel>thought\n", "<channel|>"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        (" to=self<|message|>", "<|eom|><|start|>assistant to=user<|message|>"),
        ("<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>"),
        ("<|begin_of_thought|>", "<|end_of_thought|>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("◁think▷", "◁/think▷"),
        ("<mm:think>", "</mm:think>"),
    ],
)
def test_a_thought_in_any_models_tags_is_no_answer(opening, closing):
    thought = opening + r"It may be \boxed{8}, yet"
    assert extract_answer(thought) is extract_answer(f"{thought}{closing}I cannot tell.") is None
    assert extract_answer(f"{thought}{closing}The answer is 9.<|end|>") == "9"


def test_a_gold_with_thinking_gives_its_final_answer():
    assert is_correct(r"\boxed{5}", r"<think>\boxed{4}</think> The answer is 5.")


@pytest.mark.parametrize(
    ("gold", "expected"), [("1 2\n2 1", True), ("1  2 \r\n2 1", True), ("1 2", False), ("1\n2 2 1", False)]
)
def test_every_line_of_a_tag_counts(gold, expected):
    assert is_correct("<answer>1 2\n2 1</answer>", gold) is expected


@pytest.mark.parametrize(
    ("lines", "gold", "expected"),
    [
        *(("5\n-3", "2", False), ("1\n234", "1234", False), ("2\n1/2", "2.5", False), ("a b\nc d", "d c\nb a", False)),
        *(("5\n-3", "-3, 5", True), ("x = 1\ny = 2", "(1,2)", True), ("1\n2", "1 2", True), ("1 +\n2", "3", True)),
        ("0.5\nYes", "1/2\nyes", True),
    ],
)
def test_lines_never_fuse_into_one_value(lines, gold, expected):
    assert is_correct(f"<answer>{lines}</answer>", gold) is expected


@pytest.mark.parametrize("number", ["8.7e8", r"8.7\times10^{8}", r"0.\overline{3}", "4:30"])
def test_the_last_number_is_taken_whole(number):
    assert extract_answer(f"It comes to {number}.", "last_number") == number


def test_a_long_chain_of_names_is_wrong_and_raises_nothing():
    assert not is_correct(r"\boxed{" + "AB=" * 660 + "6}", "5")


@pytest.mark.parametrize(
    ("completion", "found"),
    [
        ("I first got \\boxed{4}, but no.\n<answer>5</answer>", "5"),
        ("<answer>4</answer> No: \\boxed{5}", "5"),
        ("\\boxed{4}\n<answer>It is \\boxed{5}.</answer>", "5"),
        ("\\boxed{5}\n<answer></answer>", "5"),
        ("\\boxed{5}, with no <answer> tags.", "5"),
        ("The answer is 5</s>", "5"),
        ("The answer is 5<end_of_turn>", "5"),
    ],
)
def test_the_later_of_a_box_and_a_tag_counts_without_control_tokens(completion, found):
    assert extract_answer(completion) == found
