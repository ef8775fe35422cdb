import ast

import pytest
import torch

from coda_agent.agent.prompt import EXAMPLE_PROGRAM, EXAMPLE_TASK, instructions, prompt_for
from coda_agent.primitives import language_reference, meaning, parse, verify
from coda_agent.tasks import builtin_names, builtin_solution, derive_shape, draw, exact, load_task, parse_task


def calls(source):
    return {node.func.id for node in ast.walk(ast.parse(source)) if isinstance(getattr(node, "func", None), ast.Name)}


def test_the_instructions_hold_the_language_reference():
    assert language_reference().strip() in instructions()


def test_the_worked_example_is_right():
    task = parse_task(EXAMPLE_TASK.read_text(), "example.yaml")
    arguments = draw(task, derive_shape(task, "small"))
    program = verify(parse(EXAMPLE_PROGRAM.read_text()), arguments)
    torch.testing.assert_close(meaning(program, arguments), exact(task, arguments))


def test_the_arguments_say_what_is_quantized_and_what_routes():
    arguments = prompt_for(load_task("moe_int4")).request.rpartition("arguments:\n")[2].splitlines()
    assert arguments[1] == "- ids: int32[T, k] (each token's experts, out of E)"
    assert arguments[3] == "- w_gate: bf16[E, H, D] (quantized to int4, with a scale for each group of 64)"


@pytest.mark.parametrize("name", builtin_names())
def test_no_prompt_holds_a_builtin_answer(name):
    task, solution = load_task(name), builtin_solution(name)
    prompt = prompt_for(task)
    assert prompt.instructions == instructions()
    assert task.text.strip() in prompt.request
    assert calls(solution) != calls(EXAMPLE_PROGRAM.read_text())
    epilogue = [line.strip() for line in solution.splitlines() if line.startswith(" " * 8)]
    assert epilogue
    assert not [line for line in epilogue if line in prompt.instructions]
