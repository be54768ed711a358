import random
import textwrap
import time

import pytest

from workbench.agents.reply import MAX_IDEA_CHARACTERS, MAX_PLAN_CHARACTERS, NO_IDEA, parse_reply
from workbench.text import fenced

KERNEL = "import torch\n\n\ndef run(x):\n    return x\n"
DRAFT = "def run(x):\n    return None\n"
BLOCK = fenced(KERNEL, "python")


@pytest.mark.parametrize(
    "text",
    [
        BLOCK,
        "\ufeff" + BLOCK.replace("\n", "\r\n"),
        f"~~~py\n{KERNEL}~~~",
        f"`````\n{KERNEL}``````  \nDone.",
        f"```python title=kernel.py\n{KERNEL}",
        f"Here it is: ```python\n{KERNEL}```\nDone.",
        "1. The file:\n\n" + textwrap.indent(BLOCK, "     "),
        "- " + textwrap.indent(BLOCK, "  ").lstrip(),
        fenced(textwrap.indent(KERNEL, "    ")),
        f"{fenced(DRAFT)}\nBetter:\n{BLOCK}",
        f"{BLOCK}\nUse it so:\n" + fenced("from kernel import run\nrun(x)"),
        f"```def run(x)``` is the entry point.\n{BLOCK}",
        f"<think>\n```python\n{DRAFT}</think>\n{BLOCK}",
        f"<think>short</think>{BLOCK}",
        f"{BLOCK}\n<think>\n{fenced(DRAFT)}\n</think>",
        f"The template opened this section.\n```python\n{DRAFT}</think>\n{BLOCK}",
        f"{BLOCK}\nI left out the <think> and </think> tags.",
    ],
)
def test_the_kernel_is_found(text):
    assert parse_reply(text).kernel == KERNEL


@pytest.mark.parametrize(
    "code",
    [
        "def run(x:\n    return x\n",
        "def run(x):\n    return x\0\n",
        "run = Function.apply\n",
        "if FAST:\n    def run(x): ...\n",
        'def run(x):\n    """Use:\n\n    ```\n    run(x)\n    ```\n    """\n',
        'def run(x):\n    return "<think>\u2028\x0c\\d"  # </think>\n',
        "def run(x):\n    return " + "(" * 5000 + "\n",
        "def run(x):\n    return " + "-" * 50_000 + "x\n",
    ],
    ids=range(8),
)
def test_unusual_and_broken_kernels_come_through_unchanged(code):
    assert parse_reply(f"```python\n{code}```").kernel == code


@pytest.mark.parametrize(
    "text",
    [
        "",
        "```",
        KERNEL,
        fenced("class Kernel:\n    def run(self): ..."),
        fenced("def run_kernel(x): ..."),
        fenced('"""\ndef run(x): ...\n"""'),
        fenced("# def run(x):\nsyntax error here"),
        fenced("result = run(x)"),
        fenced("-def run(x):\n+def run(y):\n     pass", "diff"),
        f"<think>\n{BLOCK}",
        f"{BLOCK}\nSo much for drafts.</think>I give up.",
    ],
)
def test_there_is_no_kernel(text):
    assert parse_reply(text).kernel is None


@pytest.mark.parametrize(
    ("text", "idea"),
    [
        ("Idea: use exp2", "use exp2"),
        ("Sure.\n**Idea:** use exp2", "use exp2"),
        ("## **IDEA: use exp2**", "use exp2"),
        ("Sure.\n## Idea\n\nUse exp2. It is one instruction.", "Use exp2"),
        ("Ideally, tiles are larger. So they are now.", "Ideally, tiles are larger"),
        ("<think>\nIdea: a draft\n</think>\nIdea: the real one", "the real one"),
        (fenced('"""Larger tiles."""\n# Idea: a comment\n' + KERNEL), "Larger tiles."),
        ("Idea: \x1b[2Jclear", "[2Jclear"),
        (BLOCK, NO_IDEA),
    ],
)
def test_the_idea(text, idea):
    assert parse_reply(text).idea == idea


def test_the_plan_is_the_other_prose():
    reply = parse_reply(f"<think>hm</think>\nIdea: exp2\n\n1. Fold.\n2. Swap.\n\n{BLOCK}\n\nThat is all.")
    assert reply.plan == "1. Fold.\n2. Swap.\n\nThat is all."


def test_a_kernel_survives_any_dressing():
    rng = random.Random(0)
    lines = ["x = 1", "# ``` ~~~", "", "s = '''\n```\n~~~\n'''", "t = '<think>'", "def f():\n\treturn 1"]
    others = ["Some prose.", "", "Call `run`.", fenced("run(x)"), f"<think>\n{fenced(DRAFT)}\n```\n</think>"]
    for _ in range(500):
        kernel = "\n".join(["import torch", *rng.choices(lines, k=rng.randrange(5)), KERNEL])
        fence = rng.choice("`~") * rng.randint(4, 7)
        closed = rng.random() < 0.8
        block = f"{fence}{rng.choice(['', 'python', ' py'])}\n{kernel}{fence * closed}"
        parts = [
            *rng.choices([*others, fenced(DRAFT)], k=rng.randrange(4)),
            textwrap.indent(block, " " * rng.randrange(9)),
            *rng.choices(others, k=rng.randrange(4) * closed),
        ]
        text = "\n".join(parts).replace("\n", rng.choice(["\n", "\r\n"]))
        assert parse_reply(text).kernel == kernel, text


def test_noise_gives_a_bounded_answer():
    rng = random.Random(1)
    tokens = [
        "```",
        "~~~",
        "python",
        "\n",
        "\n",
        "\r",
        " ",
        "\t",
        "<think>",
        "</think>",
        "def run(",
        "Idea:",
        "\0",
        "w" * 900,
    ]
    for _ in range(2000):
        reply = parse_reply("".join(rng.choices(tokens, k=rng.randrange(40))))
        assert 0 < len(reply.idea) <= MAX_IDEA_CHARACTERS and "\n" not in reply.idea
        assert len(reply.plan) <= MAX_PLAN_CHARACTERS + 50
        assert reply.kernel is None or "run" in reply.kernel


@pytest.mark.parametrize("unit", ["`", "` ", " ", "*", "```\n", "<think>", "</think>\n", "def ", "```\nrun(\n```\n"])
def test_long_replies_take_linear_time(unit):
    text = "Idea" + unit * (300_000 // len(unit)) + "x\n" + unit * (300_000 // len(unit)) + "x`"
    started = time.process_time()
    parse_reply(text)
    # A quadratic pass over this much text would take minutes.
    assert time.process_time() - started < 5
