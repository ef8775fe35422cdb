"""Dropout's generator, its PyTorch function, and the primitive's type rule."""

import math

import pytest
import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx

from coda_agent.compiler import Kernel
from coda_agent.errors import GuardError, InputError, ProgramError
from coda_agent.nn import dropout
from coda_agent.primitives import parse, verify
from coda_agent.primitives.dropout import kept

SIDE = 512
PROGRAM = "def kernel(x, p, seed):\n    with tiles(x) as t:\n        y = store(dropout({}))\n    return y"


def mask(seed, p=0.5, first=0):
    return kept(first + torch.arange(SIDE * SIDE), p, torch.tensor(seed)).view(SIDE, SIDE)


def assert_rate(events, rate):
    """Within five standard deviations."""
    assert abs(events.double().mean() - rate) < 5 * math.sqrt(rate * (1 - rate) / events.numel())


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
@pytest.mark.parametrize("seed", [0, 1, -(2**63), 2**32])
def test_elements_are_dropped_at_the_rate_asked_for(seed, p):
    dropped = ~mask(seed, p)
    assert_rate(dropped[:, ::2], p)
    assert_rate(dropped[:, 1::2], p)
    # The rows' and the columns' counts scatter as binomials do: no more, and no less.
    for counts in (dropped.sum(0), dropped.sum(1)):
        assert 0.65 < counts.double().var() / (SIDE * p * (1 - p)) < 1.45


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_neighbours_rows_and_nearby_seeds_are_independent(p):
    first = mask(7, p)
    others = [mask(7, p, distance) for distance in (1, 2, 3, 8, SIDE, SIDE + 1, 2**16, 2**32, 2**33, 2**34)]
    others += [mask(seed, p) for seed in (6, 8, 9, 7 + 2**31, 7 + 2**32, 7 - 2**63)]
    for other in others:
        assert_rate(first ^ other, 2 * p * (1 - p))
    assert_rate(first ^ others[1] ^ others[4] ^ mask(7, 0.5, SIDE + 2), 0.5)


def test_the_mask_never_changes():
    """A checkpoint's seed must go on meaning the same mask."""
    assert "".join(str(int(bit)) for bit in mask(1234)[0, :32]) == "01000011101100110100100000101101"


def test_the_mask_follows_the_flat_index_and_not_the_strides():
    x, seed = torch.rand(7, 5).T + 1, torch.tensor([3])
    y = dropout(x, 0.25, seed)
    torch.testing.assert_close(y, x * kept(torch.arange(35), 0.25, seed).view(5, 7) / 0.75)
    assert torch.equal(dropout(x.flatten(), 0.25, 3), y.flatten())


def test_the_gradient_repeats_the_mask():
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: dropout(x, 0.4, 5), x)


def test_a_tracer_sees_one_operator_and_a_compiler_sees_arithmetic():
    def operators(function):
        graph = make_fx(function)(torch.ones(4, 6), torch.tensor(2)).graph
        return [node.target.namespace for node in graph.nodes if node.op == "call_function"]

    def function(x, seed):
        return dropout(x, 0.5, seed)

    assert operators(function) == ["coda_agent"]
    assert set(operators(dispatch_functionalize(function, FunctionalTensorMode()))) == {"aten"}


@pytest.mark.parametrize("shape", [(5, 7), (2, 3, 130), (0, 4)])
def test_a_kernel_has_the_functions_mask_at_any_rate(shape):
    kernel, x, seed = Kernel(PROGRAM.format("t, p, seed")), torch.randn(shape), torch.tensor(-(2**40) - 3)
    for p in (0.0, 1e-5, 0.3, 1.0):
        torch.testing.assert_close(kernel(x, p, seed), dropout(x, p, seed))
    assert torch.equal(kernel(x, 0.0, seed), x)
    assert not kernel(x, 1.0, seed).any()


@pytest.mark.parametrize("p", [-0.1, 1.5, math.nan])
def test_a_rate_that_is_no_probability_is_refused(p):
    x, seed = torch.ones(2, 2), torch.tensor(0)
    with pytest.raises(InputError, match="from 0 to 1"):
        dropout(x, p, seed)
    with pytest.raises(GuardError, match=r"line 3: .*from 0 to 1"):
        Kernel(PROGRAM.format("t, p, seed"))(x, p, seed)


@pytest.mark.parametrize(
    ("call", "cause"),
    [("t, 2, seed", "from 0 to 1"), ("t, t, seed", "a scalar argument"), ("t, p, p", "a seed is one integer")],
)
def test_a_misused_primitive_names_the_cause(call, cause):
    with pytest.raises(ProgramError, match=cause):
        verify(parse(PROGRAM.format(call)), [torch.ones(2, 2), 0.5, torch.tensor(0)])


@pytest.mark.gpu
def test_a_cuda_graph_and_torch_compile_have_the_cpus_mask():
    x, seed = torch.randn(300, 301, device="cuda"), torch.tensor(2**61, device="cuda")
    for function in (dropout, torch.compile(dropout, fullgraph=True), Kernel(PROGRAM.format("t, p, seed"))):
        function(x, 0.3, seed)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = function(x, 0.3, seed)
        seed += 1
        graph.replay()
        torch.testing.assert_close(y.cpu(), dropout(x.cpu(), 0.3, seed.cpu()))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [2**16, 2**16 + 1])
def test_a_kernel_counts_past_2_to_the_33_elements(width):
    source = PROGRAM.format("t, p, seed").replace("store", "row_sum")
    rows, seed = 2**17 + 3, torch.tensor(11, device="cuda")
    counts = Kernel(source)(torch.ones((), device="cuda").expand(rows, width), 0.5, seed)
    for row in (0, 2**15, 2**16, rows - 1):
        assert counts[row] == 2 * kept(row * width + torch.arange(width, device="cuda"), 0.5, seed).sum()
