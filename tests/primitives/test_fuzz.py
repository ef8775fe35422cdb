"""Any text is a program or a ProgramError, and whatever verifies has a meaning and a lowering."""

import random
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coda_agent.compiler import Target
from coda_agent.compiler.lowering import candidate_plans, lower_with
from coda_agent.errors import ProgramError
from coda_agent.primitives import meaning, parse, verify
from coda_agent.primitives.registry import PRIMITIVES
from tests.compiler.cases import CASES

TOKEN = re.compile(r"\w+\.\d+|\w+|\s+|.")
ODD = [
    "0",
    "-1",
    "1e999",
    "None",
    "...",
    "()",
    "'x'",
    "True",
    "2**61",
    "0.5",
    "*",
    ",",
    "@",
    ".T",
    "[0]",
    "[:0]",
    "[None]",
]
ODD += ["bf16", "bool", "int32", "nan", "\0", "\n", "\t", "(", ")", "=", "kernel", "a.shape", "(1, 2)", "//", "**", "%"]


def outcome(source, arguments):
    try:
        program = verify(parse(source), arguments)
    except ProgramError as error:
        assert error.cause and "{it}" not in str(error)
        return "refused"
    target = Target.of("cpu")
    lower_with(
        program, arguments, target, dict(enumerate(some[0] for some in candidate_plans(program, arguments, target)))
    )
    try:
        outputs = meaning(program, arguments)
    except IndexError as error:
        assert "out of range for size" in str(error)
    else:
        assert [output.shape for output in outputs] == [output.shape for output in program.outputs]
    return "verified"


def mutated(source, choose):
    tokens = TOKEN.findall(source)
    words = [at for at, token in enumerate(tokens) if token[0] not in " \n(),:=[]" and at > tokens.index(":")]
    names = [token for token in tokens if token.isidentifier()]
    for at in choose.sample(words, choose.choice([1, 1, 2])):
        calls = tokens[at + 1 : at + 2] == ["("]
        alike = list(PRIMITIVES) if calls else names if tokens[at].isidentifier() else ["+", "*", "/", "<", "2", "3"]
        tokens[at] = choose.choice(
            [choose.choice(alike), choose.choice(alike), choose.choice(ODD), tokens[at] + choose.choice(ODD)]
        )
    return "".join(tokens)


@pytest.mark.parametrize("name", CASES)
def test_damaged_programs_are_refused_or_mean_something(name):
    case, choose = CASES[name], random.Random(name)
    arguments = case.arguments({"M": 9, "N": 8, "K": 5})
    assert outcome(case.source, arguments) == "verified"
    assert "refused" in [outcome(mutated(case.source, choose), arguments) for _ in range(60)]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(st.characters()), st.sampled_from(["{}", "def kernel(a):\n    return {}", "def kernel(a):\n    {}"]))
def test_any_text_gets_an_answer(text, template):
    assert outcome(template.replace("{}", text), [torch.ones(3)]) in ("refused", "verified")
