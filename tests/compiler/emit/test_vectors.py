"""The kernels that finish reductions."""

import pytest
import torch

from coda_agent.compiler import Target
from coda_agent.compiler.emit import vectors
from coda_agent.compiler.lowering import lower_with
from coda_agent.compiler.plan import Plan
from coda_agent.primitives import parse, verify
from tests.compiler.cases import Case, assert_matches_meaning

BOTH_AXES = Case(
    "x: fp32[M, N]",
    """
    with tiles(x) as t:
        lse, peak, total = row_logsumexp(t), row_max(t), column_var(t)
    return lse, lse - peak, total
    """,
)
NARROW = {0: Plan("portable", 16, 16, 0, 16, 1)}


def finishers(rows, columns=4096, target="sm_90"):
    arguments = [torch.empty(rows, columns, device="meta")]
    executable = lower_with(verify(parse(BOTH_AXES.source), arguments), arguments, Target.named(target), NARROW)
    return [launch.work for launch in executable.launches if launch.kind == "vector"]


def test_reductions_of_any_lengths_share_one_launch_and_one_fold_each():
    (kernel,) = finishers(100)
    assert kernel.source.count("logsumexp_fold") == 1


def test_a_size_class_shares_its_kernel_even_where_rows_and_columns_are_as_many():
    assert len({finishers(rows)[0].source for rows in (2049, 3000, 4096)}) == 1


def test_few_rows_with_many_parts_are_spread_over_many_programs_that_load_once():
    (kernel,) = finishers(512, 16384)
    assert kernel.grid >= 512 // 8 + 16384 // 128
    assert "for " not in kernel.source


@pytest.mark.parametrize(("target", "early"), [("sm_80", False), ("sm_90", True), ("sm_100", True)])
def test_it_starts_early_where_the_gpu_can(target, early):
    (kernel,) = finishers(100, target=target)
    assert (("launch_pdl", True) in kernel.options) == ("wait_for_previous" in kernel.source) == early


def test_more_parts_than_a_tile_holds_are_merged_in_a_loop(monkeypatch):
    monkeypatch.setattr(vectors, "TILE", 16)
    executable = assert_matches_meaning(BOTH_AXES.source, BOTH_AXES.arguments({"M": 37, "N": 75, "K": 1}), plans=NARROW)
    assert executable.launches[-1].source.count("for first") == 2  # the logsumexp's serves the maximum


PASS = """
def kernel(x, y, eps):
    with tiles(x) as t:
        total, spread, lse = row_sum(t), row_var(t), row_logsumexp(t)
        top, place = row_max(t), row_argmax(t)
    return {}
"""


@pytest.mark.parametrize(
    ("returned", "launches"),
    [("cast(total, bf16), rsqrt(spread + eps) * top, lse, place, top > 2", 1), ("total + y, lse", 2), ("sum(top)", 3)],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pass_over_whole_rows_finishes_what_needs_only_their_statistics(device, returned, launches):
    arguments = [torch.randn(3, 7, 100, device=device), torch.randn(3, 7, device=device), 0.5]
    assert len(assert_matches_meaning(PASS.format(returned), arguments).launches) == launches
