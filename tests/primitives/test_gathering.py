import pytest
import torch

from coda_agent.errors import ProgramError
from coda_agent.primitives import meaning, parse, verify
from tests.compiler.cases import assert_matches_meaning

GATHER = parse("def kernel(t, indices):\n    return gather(t, indices)")


def gathered(*arguments):
    return meaning(verify(GATHER, arguments), arguments)[0]


@pytest.mark.parametrize("shape", [(5, 3), (2, 4, 1), (1, 9), (5, 0)])
def test_a_gather_is_pytorchs_from_rows_and_from_a_vector(shape):
    rows, indices = torch.randn(*shape[:-1], 7), torch.randint(7, shape)
    torch.testing.assert_close(gathered(rows, indices), rows.gather(-1, indices).double())
    vector = torch.randn(7)
    torch.testing.assert_close(gathered(vector, indices), vector[indices].double())


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_that_would_reach_a_neighbouring_row_is_an_error(index):
    with pytest.raises(IndexError):
        gathered(torch.randn(3, 4), torch.tensor([[0], [index], [0]]))


@pytest.mark.parametrize(
    ("t", "indices", "cause"),
    [
        (torch.ones(3, 4), torch.ones(2, 2).long(), "a list of indices for each of its rows"),
        (torch.ones(3, 4), torch.ones(3).long(), "a list of indices for each of its rows"),
        (torch.ones(3, 4), torch.ones(3, 2), "indices are integers"),
        (torch.ones(3, 4).long(), torch.ones(3, 2).long(), "rows of floats"),
    ],
)
def test_a_gather_names_the_operand_that_does_not_fit(t, indices, cause):
    with pytest.raises(ProgramError, match=cause):
        verify(GATHER, [t, indices])


@pytest.mark.parametrize(("length", "checks"), [(6, 0), (5, 1)])
def test_indices_that_a_reduction_found_are_checked_only_against_a_shorter_vector(length, checks):
    source = "def kernel(x, v):\n    return gather(v, row_topk(x, 2)[1])"
    assert len(verify(parse(source), [torch.ones(3, 6), torch.ones(length)]).checks) == checks


def test_a_block_can_look_up_its_own_argmax():
    source = """
def kernel(x, y, codes):
    with tiles(x, y) as (s, t):
        best = row_argmax(s)
        return pick(t, best), store(s - table(codes, best))
"""
    x, y, codes = arguments = torch.randn(5, 12), torch.randn(5, 12), torch.randn(12, 12)
    picked, left = meaning(verify(parse(source), arguments), arguments)
    torch.testing.assert_close(picked.float(), y[torch.arange(5), x.argmax(1)])
    torch.testing.assert_close(left.float(), x - codes[x.argmax(1)])
    assert_matches_meaning(source, arguments)
