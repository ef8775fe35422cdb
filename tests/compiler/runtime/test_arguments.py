"""Arguments that overlap, that are not what their memory holds, or that autograd is following."""

import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from coda_agent.compiler import Kernel, ProgramOp
from coda_agent.compiler.runtime.differentiable import Loaded
from coda_agent.compiler.runtime.overlaps import OverlapChecker, check_distinct
from coda_agent.errors import InputError
from coda_agent.nn import ops

pytestmark = pytest.mark.filterwarnings("ignore::coda_agent.compiler.runtime.gradients.GradientWarning")

ADD = Loaded("def kernel(x, total):\n    with tiles(x) as t:\n        y = accumulate(t, total)\n    return y")
DOUBLE = "def kernel(x):\n    with tiles(x) as t:\n        y = store(2 * t)\n    return y"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def grid(request):
    return torch.arange(64.0, device=request.param).reshape(8, 8)


def test_every_call_refuses_an_overlap_and_takes_slices_that_only_interleave(grid):
    expected = grid[:, :3] + grid[:, 3:6]
    assert torch.equal(ADD(grid[:, :3], grid[:, 3:6]), expected)
    before = grid.clone()
    for x, total in [(grid[:, :3], grid[:, 2:5]), (grid[:, 4:7], grid[:, 3:6]), (grid, grid), (grid.T, grid)]:
        with pytest.raises(InputError, match="writes argument 2, whose memory overlaps argument 1"):
            ADD(x, total)
    assert torch.equal(grid, before)


def test_a_written_tensor_may_not_overlap_itself(grid):
    for total in (grid[0].expand(4, 8), grid.as_strided((4, 8), (7, 1))):
        with pytest.raises(InputError, match="overlaps itself"):
            ADD(torch.ones_like(grid[:4]), total)


def refused(check, *arguments):
    try:
        check(*arguments)
    except InputError:
        return True
    return False


def test_overlaps_are_those_that_listing_the_entries_finds():
    memory = torch.arange(64)
    layouts = itertools.product([(2, 3), (1, 2), (0, 2)], [(1, 2), (3, 2), (4, 2), (0, 1), (7, 1)], [0, 1, 5])
    views = [memory.as_strided(*layout) for layout in layouts]
    for view in views:
        assert refused(check_distinct, [view], [0]) == (view.unique().numel() < view.numel())
    for pair in itertools.product(views, views):
        addresses = [8 * view.storage_offset() for view in pair]
        assert refused(OverlapChecker(pair, [0]).check, addresses) == torch.isin(*map(torch.unique, pair)).any()


class Halved(torch.Tensor):
    """Its value is half of what its memory holds."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory):
        tensor = torch.Tensor._make_subclass(cls, memory)
        tensor.memory = memory
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args, kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].memory)
        return func(*tree_map_only(cls, lambda x: x.memory / 2, args), **kwargs or {})


def test_a_tensor_whose_memory_is_not_its_value_gives_pytorchs_result(grid):
    double, z = Kernel(DOUBLE), torch.complex(grid, grid)
    zeros = torch._efficientzerotensor(grid.shape, device=grid.device)
    for x, value in [(z.imag, grid), (z.conj().imag, -grid), (zeros, 0 * grid), (Halved(grid), grid / 2)]:
        assert torch.equal(double(x), 2 * value)
    assert torch.equal(ops.column_sums(z.conj().imag), -grid.sum(0))


def test_a_write_reaches_a_negated_view(grid):
    z = torch.complex(grid, grid)
    total = ADD(z.real, z.conj().imag)
    assert not z.imag.any() and torch.equal(z.real, grid) and total.data_ptr() == z.imag.data_ptr()


@pytest.mark.parametrize("returned", ["y", "y.T[1:]"])
def test_an_output_that_is_a_view_has_its_gradient(grid, returned):
    double = Loaded(DOUBLE.replace("return y", f"return {returned}, x[0]"))
    doubled, row = double(grid.requires_grad_())
    assert row.data_ptr() == grid.data_ptr()
    expected = eval(returned, {"y": 2 * grid})
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum() + x.sum(), grid) for y, x in [(doubled, row), (expected, grid[0])])
    )
    with torch.no_grad():
        assert not double(grid)[0].requires_grad


def test_a_bare_kernel_refuses_an_input_that_needs_a_gradient(grid):
    with pytest.raises(InputError, match="has no gradient"):
        Kernel(DOUBLE)(grid.requires_grad_())


@pytest.mark.parametrize("follows", ["x", "total"])
def test_a_write_joins_the_history_of_the_tensor_that_it_is_in(grid, follows):
    leaf = grid.clone().requires_grad_()
    x, total = (leaf, grid) if follows == "x" else (grid, leaf * 1)
    ADD(x[:4], total[4:])
    rows = torch.autograd.grad(total.sum(), leaf)[0].mean(1).tolist()
    assert rows == [1] * 4 + [int(follows == "total")] * 4


def test_a_write_that_pytorch_forbids_is_not_made(grid):
    leaf = grid.clone().requires_grad_()
    with torch.inference_mode():
        frozen = grid.clone()
    for total, cause in [(leaf, "leaf Variable"), (leaf[:], "leaf Variable"), (frozen, "inference mode")]:
        with pytest.raises((RuntimeError, InputError), match=cause):
            ADD(grid, total)
        assert torch.equal(total, grid)
    with torch.no_grad():
        assert torch.equal(ADD(grid, leaf), 2 * grid) and leaf.is_leaf


@pytest.mark.parametrize("exported", [False, True])
def test_forward_mode_and_functorch_are_errors_and_never_zeros(exported):
    double = ProgramOp("coda_test::double", "(Tensor x) -> Tensor", DOUBLE) if exported else Loaded(DOUBLE)
    x = torch.ones(2, 2)
    with forward_ad.dual_level():
        assert torch.equal(double(x), 2 * x)
        with pytest.raises(InputError, match="forward-mode"):
            double(forward_ad.make_dual(x, x))
    with pytest.raises(InputError, match="forward-mode"):
        torch.func.jvp(double, (x,), (x,))
    with pytest.raises((RuntimeError, InputError), match=r"torch\.func|functorch"):
        torch.func.grad(lambda x: double(x).sum())(x)


@pytest.mark.parametrize("trace", [lambda function, x: make_fx(function)(x), torch.jit.trace])
def test_a_tracer_that_would_miss_the_launches_is_refused(trace):
    double = Kernel(DOUBLE)
    with pytest.raises(InputError, match="export its run"):
        trace(lambda x: double(x), torch.ones(2, 2))
