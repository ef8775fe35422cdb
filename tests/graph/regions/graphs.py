"""ATen graphs of small functions, as torch.compile would make them, and ways to look at their cuts."""

import operator

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.utils._pytree import tree_leaves

from coda_agent.graph.regions import cut, replace
from coda_agent.graph.regions.kinds import name_of
from coda_agent.graph.regions.replaying import replay


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape))).to(dtype)


def traced(function, *arguments, dynamic=()):
    """Each dimension whose size is in `dynamic` is symbolic."""
    mode = FakeTensorMode(shape_env=ShapeEnv())

    def fake(x):
        kinds = [DimDynamic.DUCK if size in dynamic else DimDynamic.STATIC for size in x.shape]
        return mode.from_tensor(x, symbolic_context=StatelessSymbolicContext(kinds))

    with enable_python_dispatcher():
        module = make_fx(function, tracing_mode="symbolic" if dynamic else "fake")(*map(fake, arguments))
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def with_gradients(function):
    """The function, which then also takes its result's gradient, and also returns those of its arguments."""

    def joint(*arguments):
        inputs = [x.detach().requires_grad_() for x in arguments[:-1]]
        result = function(*inputs)
        return result, *torch.autograd.grad(result, inputs, arguments[-1])

    return joint


def only_region(function, *arguments, **options):
    (place,) = cut(traced(function, *arguments, **options)).places
    return place.region


def names(nodes):
    return [name_of(node) for node in nodes]


def put_in_regions(module):
    """Replaces each region by a call of its own code, and gives the cut."""

    def emitter(region):
        scope = {"torch": torch}
        exec(region.code, scope)

        def region_call(*arguments):
            return [x.contiguous() for x in tree_leaves(scope["reference"](*arguments))]

        def emit(graph, arguments):
            call = graph.call_function(region_call, tuple(arguments))
            return [graph.call_function(operator.getitem, (call, at)) for at in range(len(region.outputs))]

        return emit

    found = cut(module)
    assert [fault for place in found.places if (fault := replay(place, torch.device("cpu")))] == []
    replace(module, {place: emitter(place.region) for place in found.places})
    return found


def assert_same_results(function, *arguments, dynamic=(), others=()):
    """Of the function and of its graph with the regions put in: on the arguments, then on the `others`."""
    module = traced(function, *arguments, dynamic=dynamic)
    found = put_in_regions(module)
    for some in filter(None, (arguments, others)):
        ours, theirs = ([x.clone() for x in some] for _ in range(2))
        got, want = (tree_leaves((run(*given), given)) for run, given in ((module, ours), (function, theirs)))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    return found, module
