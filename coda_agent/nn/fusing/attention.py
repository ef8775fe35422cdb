"""Keeps an attention function of transformers' registry, such as FlashAttention's, out of a layer's graphs.

Dynamo cannot trace most of them, and we would gain nothing by it. So it traces a placeholder, and the layer is still
one graph to it. We cut that graph at the placeholder and compile each side, and the function runs between them.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.comptime import comptime
from torch._dynamo.exc import Unsupported
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake, unset_fake_temporarily
from torch.fx.passes.split_module import split_module
from torch.utils._pytree import tree_map_only

from coda_agent.nn.launching import product_dtype

Attention = Callable[..., tuple[Tensor, Any]]
Compile = Callable[[fx.GraphModule, Sequence[Any]], Callable[..., Any]]

_REGISTRY = "transformers.modeling_utils"
# The homes of the functions that stay in the graph. The first two only call PyTorch's own attention.
_TRACED = ("transformers.integrations.sdpa_attention", "transformers.integrations.flex_attention", __name__)
_PLACE = "_coda_place"  # of a module among its part's. A graph that held the module could not serve other layers


@dataclass
class _Call:
    modules: Sequence[nn.Module]
    weights: dict[int, Any] = field(default_factory=dict)  # each function's second result, by its module's place


class _Weights:
    """Stands for a function's second result, which may be None. The layer may drop it or return it."""

    def __init__(self, place: int) -> None:
        self.place = place


_CALL: ContextVar[_Call] = ContextVar("call")


def run_around(modules: Sequence[nn.Module], run: Callable[..., Any], *arguments: Any) -> Any:
    """Runs the graph of the part that has these modules, with placeholders for the functions that they use."""
    if not (functions := _kept_out(modules)):
        return run(*arguments)
    with _replaced(functions, call := _Call(modules)):
        result = run(*arguments)
    return result if isinstance(result, Tensor) else tree_map_only(_Weights, lambda x: call.weights[x.place], result)


def _kept_out(modules: Sequence[nn.Module]) -> dict[str, Attention]:
    registry = getattr(sys.modules.get(_REGISTRY), "ALL_ATTENTION_FUNCTIONS", {})
    configs = {id(state["config"]): state["config"] for state in map(vars, modules) if "config" in state}
    names = {getattr(config, "_attn_implementation", None) for config in configs.values()}  # each is slow to read
    found = {name: function for name in names if name and (function := registry.get(name))}
    return {name: function for name, function in found.items() if getattr(function, "__module__", None) not in _TRACED}


@contextmanager
def _replaced(functions: dict[str, Attention], call: _Call) -> Iterator[None]:
    overrides = sys.modules[_REGISTRY].ALL_ATTENTION_FUNCTIONS._local_mapping
    before, token = dict(overrides), _CALL.set(call)
    overrides.update({name: _stand_in(function) for name, function in functions.items()})
    for place, module in enumerate(call.modules):
        vars(module)[_PLACE] = place
    try:
        yield
    finally:
        for module in call.modules:
            vars(module).pop(_PLACE, None)
        for name in functions.keys() - before.keys():
            del overrides[name]
        overrides.update(before)
        _CALL.reset(token)


@functools.cache
def _stand_in(function: Attention) -> Attention:
    @torch.compiler.allow_in_graph
    def placeholder(place: int, query: Tensor, key: Tensor, value: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        shape, dtype = (query.shape[0], query.shape[2], query.shape[1], value.shape[3]), product_dtype(value)
        if is_fake(query):  # the function may read weights of the module's, so the result may always need a gradient
            return value.new_empty(shape, dtype=dtype, requires_grad=torch.is_grad_enabled()).clone()
        call = _CALL.get()
        with _unchanged(module := call.modules[place]):
            output, call.weights[place] = function(module, query, key, value, *args, **kwargs)
        return output.to(dtype).reshape(shape).contiguous()

    def attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # the registry is every thread's
            return function(module, query, key, value, *args, **kwargs)
        comptime(_refuse_shared_state)
        place = getattr(module, _PLACE)
        return placeholder(place, query, key, value, *args, **kwargs), _Weights(place)

    return attend


@contextmanager
def _unchanged(module: nn.Module) -> Iterator[None]:
    """The graph has already read the module's attributes. If one is set, that is undone, and the layer starts again."""
    before = [(table, dict(table)) for table in (vars(module), module._buffers)]
    yield
    if any(table.get(name) is not old.get(name) for table, old in before for name in table | old):
        for table, old in before:
            table.clear()
            table.update(old)
        raise Unsupported("its attention function sets an attribute that the layer may read")


def _refuse_shared_state(context: Any) -> None:
    """Dynamo sets attributes only after a graph has run, and gives the graph a copy of each list."""
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    module, args, kwargs = (tracer.symbolic_locals[name].realize() for name in ("module", "args", "kwargs"))
    if tracer.output.side_effects.has_pending_mutation(module):
        raise Unsupported("it sets an attribute that its attention function may read")
    if any(issubclass(x.python_type(), list | dict) for x in (*args.items, *kwargs.items.values())):
        raise Unsupported("it gives its attention function a list or a dict, which that may change")


def compile_around(graph_module: fx.GraphModule, example_inputs: Sequence[Any], compile_piece: Compile) -> Any:
    nodes = list(graph_module.graph.nodes)
    cuts = [getattr(node.target, "__module__", None) == __name__ for node in nodes]
    if not any(cuts):
        return compile_piece(graph_module, example_inputs)
    # Each placeholder is a piece of its own, with an odd number.
    numbers = {node: 2 * n - cut for node, n, cut in zip(nodes, itertools.accumulate(cuts), cuts, strict=True)}
    whole = split_module(graph_module, graph_module, numbers.__getitem__, keep_original_order=True)
    mode = TracingContext.get().fake_mode
    assert mode is not None
    compiler = _PieceCompiler(whole, compile_piece)
    with mode, enable_python_dispatcher():
        compiler.run(*tree_map_only(Tensor, mode.from_tensor, list(example_inputs)))
    for name, compiled in compiler.compiled.items():
        delattr(whole, name)
        setattr(whole, name, compiled)
    return whole.forward


class _PieceCompiler(fx.Interpreter):
    """Runs the pieces on fake tensors, which gives each its example inputs."""

    def __init__(self, whole: fx.GraphModule, compile_piece: Compile) -> None:
        super().__init__(whole)
        self.compile_piece, self.compiled = compile_piece, dict[str, Callable[..., Any]]()

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        piece = self.fetch_attr(target)
        is_placeholder = int(target.rpartition("_")[2]) % 2
        with unset_fake_temporarily():
            self.compiled[target] = piece.forward if is_placeholder else self.compile_piece(piece, args)
        with _disable_saved_tensors_hooks_during_tracing():  # or checkpointing would count these too
            return piece(*args)
