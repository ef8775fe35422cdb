import pytest
import torch

from coda_agent.agent.rewriter import candidates
from coda_agent.primitives import meaning, parse, verify
from coda_agent.tasks import (
    builtin_names,
    builtin_solution,
    derive_shape,
    draw,
    exact,
    load_task,
    meta_arguments,
    parse_task,
    widen,
)
from tests.graph.blemishes import blemishes
from tests.graph.cases import CASES, Case
from tests.graph.chains import chain


def blocks(task, source):
    return verify(parse(source), meta_arguments(task, task.shapes[0])).passes


def assert_all_are_right(task, sources):
    """At sizes and scalars that the rewriter never saw."""
    arguments = draw(task, derive_shape(task, "small"), vary_scalars=True)
    expected, dtypes = exact(task, arguments), [output.dtype for output in task.reference(*arguments)]
    for source in sources:
        program = verify(parse(source), arguments)
        assert [output.dtype for output in program.outputs] == dtypes
        for found, wanted in zip(meaning(program, widen(task, arguments)), expected, strict=True):
            torch.testing.assert_close(found.double(), wanted.double(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", builtin_names())
def test_a_built_in_task_takes_no_more_blocks_than_its_solution(name):
    task = load_task(name)
    sources = candidates(task)
    assert blocks(task, sources[0]) <= blocks(task, builtin_solution(name))
    assert not any(map(blemishes, sources))
    assert_all_are_right(task, sources)


@pytest.mark.parametrize("name", CASES)
def test_an_unseen_task_is_solved_in_the_fewest_blocks(name):
    task = CASES[name].task()
    sources = candidates(task)
    assert min(blocks(task, source) for source in sources) == CASES[name].blocks
    assert not any(map(blemishes, sources))
    assert_all_are_right(task, sources)


@pytest.mark.parametrize(
    "line",
    [
        "a = --lse",
        "a = -1 * x",
        "a = x + -z",
        "a = 1.0 * x",
        "y_2 = store(acc)",
        "a = tile(s.unsqueeze(1).expand(B, T, N))",
        "a = table(cos.reshape(M, 64)) * table(cos.reshape(M, 64))",
    ],
)
def test_a_blemish_is_noticed(line):
    assert blemishes(line)


def test_a_count_of_heads_stays_free_where_their_width_must_divide():
    case = Case(1, "x; wq; c: bf16[M, Dh/4]", "(x @ wq.T).unflatten(1, (-1, 4 * c.shape[1])).square().sum(-1)")
    task = parse_task(case.task().text.replace("fixed: ['Dh', 'Hq']", "").replace("'Hq': 4", "'Hq': 8"), "case.yaml")
    assert not task.fixed
    assert_all_are_right(task, candidates(task))


def test_a_count_of_heads_may_be_a_difference_over_their_width():
    body = "(x @ w.T)[:, : len(w) - 2 * len(kv)].unflatten(1, (-1, len(head))).relu()"
    case = Case(1, "x; w: bf16[(Hq + 2*Hk) * Dh, K]; kv: bf16[Hk*Dh]; head: bf16[Dh]", body)
    task = parse_task(case.task().text.replace("fixed: ['Dh', 'Hq', 'Hk']", ""), "case.yaml")
    assert not task.fixed
    assert_all_are_right(task, candidates(task))


@pytest.mark.parametrize("seed", range(30))
def test_a_random_chain_of_operators_is_solved(seed):
    task = chain(seed)
    assert_all_are_right(task, candidates(task))
