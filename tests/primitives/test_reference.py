import ast
import re
from pathlib import Path

import torch

from coda_agent.errors import ProgramError
from coda_agent.primitives import editor_stubs, language_reference, parse, verify
from coda_agent.primitives.registry import PRIMITIVES
from coda_agent.tasks import load_task, meta_arguments

MANUAL = (Path(__file__).parents[2] / "docs" / "using" / "language.md").read_text()


def test_the_reference_and_the_stubs_have_every_primitive():
    assert set(PRIMITIVES) <= set(re.findall(r"`(\w+)\(", language_reference()))
    assert {node.name for node in ast.parse(editor_stubs()).body if isinstance(node, ast.FunctionDef)} == set(
        PRIMITIVES
    )


def test_the_manual_holds_the_current_reference():
    assert language_reference() in MANUAL, "paste the output of `coda-agent language` into docs/using/language.md"


def test_the_manuals_example_verifies():
    task = load_task("residual_norm_swiglu")
    source = re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    assert verify(parse(source), meta_arguments(task, task.shapes[0])).passes == 2


def test_the_manuals_error_is_the_real_one():
    source = """def kernel(a, w):
    with gemm(a, w) as acc:
        squares = column_sum(acc * acc)
        y = store(acc * per_column(squares))
    return y"""
    message = "no error"
    try:
        verify(parse(source), [torch.ones(2, 2)] * 2)
    except ProgramError as error:
        message = str(error)
    assert f"```text\n{message}\n```" in MANUAL
