"""Broadcasts are read in place, and arithmetic on small tensors needs no block."""

import pytest
import torch

from coda_agent.compiler import Kernel
from coda_agent.errors import ProgramError
from tests.compiler.cases import Case, assert_matches_meaning

B, H, T, D = 3, 2, 5, 12
INPUTS = "x: half[B, H, T, D]; g: half[B, D]; t: half[T, D]; ids: int64[B] below B"
SIZES = "B, H, T, D = x.shape\n"


def run(body, sizes=None):
    case = Case(INPUTS, SIZES + body)
    arguments = case.arguments({"B": B, "H": H, "T": T, "D": D, "N": 1, "K": 1, **(sizes or {})}, torch.float32)
    launches = assert_matches_meaning(case.source, arguments).launches
    return Kernel(case.source)(*arguments), arguments, [launch.kind for launch in launches]


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        ("tile(g[:, None, None])", lambda g, t: g[:, None, None]),
        ("tile(t)", lambda g, t: t),
        ("tile(x[:, :1])", None),
        ("tile(x[:1, :, 1:2])", None),
        ("tile(x.transpose(0, 2).flatten(0, 2))", None),
        ("tile(g[:, None].expand(B, H * T, D).reshape(-1, D))", lambda g, t: g[:, None, None]),
        ("tile(t[:, None].expand(T, 7, D).flatten(0, 1)[: B * H * T])", lambda g, t: t.repeat_interleave(7, 0)[:30]),
        ("tile(t[:, ::3, None].expand(T, 4, 3).flatten(1))", lambda g, t: t[:, ::3].repeat_interleave(3, 1)),
        ("per_column(g[:, :1].expand(B, 4).flatten())", lambda g, t: g[:, 0].repeat_interleave(4)),
        ("per_row(g[:, :1, None])", lambda g, t: g[:, :1, None, None]),
        ("per_group(g[:, None, None, :4])", lambda g, t: g[:, None, None, :4].repeat_interleave(3, -1)),
        ("table(g[:, None, None, :6])", lambda g, t: g[:, None, None, :6].repeat(1, 1, 1, 2)),
        ("table(g, row_index() // (H * T))", lambda g, t: g[:, None, None]),
        ("tile(1 + g[:, None, None])", lambda g, t: 1 + g[:, None, None]),
        ("tile(((1 + g) * (2 - t[0]))[:, None, None])", lambda g, t: ((1 + g) * (2 - t[0]))[:, None, None]),
    ],
)
def test_a_broadcast_takes_no_launch_of_its_own(load, expected):
    y, (x, g, t, _), launches = run(f"with tiles(x) as v:\n    y = store(v + {load})\nreturn y")
    assert launches == ["tiles"]
    if expected:
        added = expected(g, t)
        torch.testing.assert_close(y, x + (added.view(x.shape) if added.numel() == x.numel() else added))


def test_a_position_from_the_chip_that_is_out_of_range_gives_nan():
    y, (_, _, t, _), _ = run("with tiles(x) as v:\n    y = store(table(t, row_index() - 2))\nreturn y")
    rows = y.flatten(0, 2)
    assert torch.equal(rows[2 : 2 + T], t)
    assert rows[:2].isnan().all() and rows[2 + T :].isnan().all()


def test_positions_in_memory_are_checked_even_through_per_row():
    with pytest.raises(IndexError):
        run("with tiles(x) as v:\n    y = store(table(g[:0], per_row(ids[:, None, None])))\nreturn y")


def test_a_table_that_could_be_for_each_position_or_for_each_sequence_is_refused():
    source = "def kernel(x, g):\n    with tiles(x) as v:\n        y = store(v * table({}))\n    return y"
    x, g = torch.randn(4, 4, 8), torch.randn(4, 8)
    torch.testing.assert_close(Kernel(source.format("g[:, None].expand(4, 4, -1)"))(x, g), x * g[:, None])
    torch.testing.assert_close(Kernel(source.format("g.flatten(0, -2)"))(x, g[:, None]), x * g)
    for table, given in (("g", g[:, None]), ("g[:, None]", g)):
        with pytest.raises(ProgramError, match="for each position or for each sequence"):
            Kernel(source.format(table))(x, given)


@pytest.mark.parametrize(
    "operands", ["1 + g, w.T", "cast(1 + g.flatten(), bf16).reshape(g.shape), w.T", "(1 + g) @ w.T", "w, (g + 1).T"]
)
def test_an_operand_may_be_arithmetic_and_is_rounded_to_the_others_dtype(operands):
    source = f"def kernel(g, w):\n    with gemm({operands}) as acc:\n        y = store(acc, dtype=fp32)\n    return y"
    g, w = torch.randn(3, 24).bfloat16(), torch.randn(40, 24).bfloat16()
    launches = assert_matches_meaning(source, [g, w]).launches
    expected = (1 + g).float() @ w.float().T
    torch.testing.assert_close(Kernel(source)(g, w), expected.T if operands.startswith("w") else expected)
    assert [launch.kind for launch in launches] == ["vector", "gemm"]


def test_arithmetic_is_not_redone_on_what_a_block_has_since_overwritten():
    first = "old = 1 + g\nwith tiles(g) as v:\n    store(2 * v, into=g)\n"
    with pytest.raises(ProgramError, match="overwrites"):
        run(first + "with tiles(g) as v:\n    y = store(tile(old))\nreturn y")


def test_arithmetic_is_redone_after_a_write_to_other_elements_of_its_input():
    first = "old = 1 + g[:, :4]\nwith tiles(g[:, 4:]) as v:\n    store(2 * v, into=g[:, 4:])\n"
    y, (_, g, *_), launches = run(first + "with tiles(g[:, :4]) as v:\n    y = store(tile(old))\nreturn y")
    assert launches == ["tiles", "tiles"]
    torch.testing.assert_close(y, 1 + g[:, :4])
