"""Runs one part of a model as one graph of the back end's.

From the outside in, a call passes the part's hooks (FSDP's among them), gradient checkpointing, and then the compiled
`forward`, which takes the part as an argument. So layers share graphs, and no graph holds on to a layer. A part that
cannot be one graph runs its own code, and the blocks within it are parts in turn.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch._C._dynamo.eval_frame import _set_lru_cache  # type: ignore[attr-defined]
from torch._dynamo.exc import BackendCompilerFailed, FailOnRecompileLimitHit, TorchDynamoException

from coda_agent.errors import one_line
from coda_agent.graph.backend import compile_graph
from coda_agent.graph.backend.donating import saved_tensors_kept
from coda_agent.nn import standins
from coda_agent.nn.fusing import attention, bitsandbytes, caches, changes, finding, obstacles, outer
from coda_agent.nn.fusing.options import OPTIONS, Options, backend_options, options_of, set_options
from coda_agent.nn.standins import STATE, Forward

# Dynamo's own limit is 8. It counts one `_Graphs`, whose graphs differ in sizes, and in whatever else the code reads.
MOST_GRAPHS = 64
_LOCK = threading.RLock()  # DataParallel's threads must not run a graph while Dynamo is tracing another
INNER = "_coda_inner"  # a block within a part, which the part's own warning covers


@dataclass
class _Graphs:
    """The graphs of one kind of part, for one kind of call."""

    run: Callable[..., Any]
    failures: dict[tuple[Any, ...], str] = field(default_factory=dict)  # by the switches of the part that failed


_GRAPHS: dict[tuple[Any, ...], _Graphs] = {}


def install(part: nn.Module, name: str, options: Options) -> bool:
    sizes = tuple(tuple(weight.shape) for weight in part.parameters())
    set_options(part, options._replace(kind=hash((options.kind, sizes))))
    return standins.install(part, _part_forward, name)


@outer.only_inlined
def _part_forward(part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return _beneath_checkpointing(type(part).forward)(part, *args, **kwargs)
    outer.use_back_end(part)
    return type(part).forward(part, *args, **kwargs)


@functools.cache
def _beneath_checkpointing(forward: Forward) -> Forward:
    """transformers may checkpoint in a wrapper around the class's `forward`. This is that wrapper, around ours."""
    names = forward.__code__.co_freevars if isinstance(forward, FunctionType) else ()
    if "forward" not in names or forward.__globals__.get("__name__") != "transformers.modeling_layers":
        return functools.partial(_run, forward)
    cells = dict(zip(names, forward.__closure__ or (), strict=True))
    cells["forward"] = CellType(functools.partial(_run, cells["forward"].cell_contents))
    return FunctionType(forward.__code__, forward.__globals__, closure=tuple(cells.values()))


def _run(forward: Forward, part: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    arguments, graphs = (*args, *kwargs.values()), None
    if obstacle := obstacles.anywhere(arguments):
        _warn(part, obstacle)
        return forward(part, *args, **kwargs)
    with _LOCK:
        bitsandbytes.settle(modules := _within(part))
        hooked = obstacles.hooked(modules[1:])
        if not (obstacle := obstacles.of_hooks(part, hooked) if hooked else ""):
            graphs = _graphs_for(forward, modules, arguments)
            if not (obstacle := graphs.failures.get(_switches(modules), "") if graphs.failures else ""):
                try:
                    if not hooked and not caches.among(arguments):
                        return attention.run_around(modules, graphs.run, forward, part, args, kwargs)
                    with obstacles.without_hooks(hooked), caches.narrowed(modules, arguments):
                        return attention.run_around(modules, graphs.run, forward, part, args, kwargs)
                except (TorchDynamoException, FailOnRecompileLimitHit) as error:  # a graph is whole, so none has ended
                    obstacle = _described(error)
    _fuse_blocks_within(part)
    result = forward(part, *args, **kwargs)  # if the arguments were at fault, this raises the model's own error
    if graphs:
        graphs.failures[_switches(modules)] = obstacle
    _warn(part, obstacle)
    return result


def _within(part: nn.Module) -> list[nn.Module]:
    """`modules()`, in a third of the time."""
    modules = [part]
    for module in modules:
        if children := module._modules:
            modules += [child for child in children.values() if child is not None and child is not part]
    return modules


def _switches(modules: Sequence[nn.Module]) -> tuple[Any, ...]:
    """The attributes that are likely to choose which code runs."""
    owners = [*modules, *{id(x): x for module in modules if (x := vars(module).get("config")) is not None}.values()]
    return tuple(x for owner in owners for x in getattr(owner, "__dict__", {}).values() if isinstance(x, bool | str))


def _graphs_for(forward: Forward, modules: Sequence[nn.Module], arguments: Sequence[Any]) -> _Graphs:
    """Dynamo does not notice a function that is patched after it has traced it. So the code is part of our own key."""
    part, classes = modules[0], tuple(map(type, modules))
    own = [(at, state["forward"]) for at, state in enumerate(map(vars, modules)) if "forward" in state]
    patched = [(at, getattr(x, "__code__", type(x))) for at, x in own if not standins.is_stand_in(x)]
    call = part.training, torch.is_grad_enabled(), *[getattr(x, "dtype", type(x)) for x in arguments]
    key = vars(part)[OPTIONS], forward, classes, changes.code_of(classes), call, *patched
    if (graphs := _GRAPHS.get(key)) is None:
        graphs = _GRAPHS[key] = _Graphs(_compiled(type(part).__name__, options_of(part)))
    return graphs


def _compiled(name: str, options: Options) -> Callable[..., Any]:
    def call(forward: Forward, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return forward(part, *args, **kwargs)

    def backend(graph_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        obstacles.refuse_patched(graph_module)
        with saved_tensors_kept():
            compile_piece = functools.partial(compile_graph, options=backend_options(options.library))
            return attention.compile_around(graph_module, example_inputs, compile_piece)

    # Dynamo keeps graphs with the code object, and remembers by its name which sizes have varied.
    call.__code__ = call.__code__.replace(co_name=f"{name}_{abs(options.kind):x}")
    compiler: Any = torch._dynamo.optimize(backend, nopython=True)
    if hasattr(compiler, "callback"):  # unless Dynamo is switched off. It runs only when no graph fits
        compiler.callback = torch._dynamo.config.patch(
            recompile_limit=MOST_GRAPHS,
            skip_fsdp_guards=False,  # or sharded layers that differ would share a graph
            optimize_ddp=False,  # it would cut a layer into pieces, and gradients arrive after each layer anyway
        )(compiler.callback)
    return functools.partial(_by_oldest_graph, compiler(call))


def _by_oldest_graph(compiled: Callable[..., Any], *arguments: Any) -> Any:
    """The oldest graph that fits is the one to run, so checkpointing's second run gets the same one as its first."""
    was_lru = _set_lru_cache(False)
    try:
        return compiled(*arguments)
    finally:
        _set_lru_cache(was_lru is not False)


def _described(error: Exception) -> str:
    if isinstance(error, FailOnRecompileLimitHit):
        return f"it has been compiled {MOST_GRAPHS} times, since something that its code reads keeps changing"
    cause = str(error).strip().partition("\n")[0]
    if isinstance(error, BackendCompilerFailed):
        if isinstance(error.inner_exception, obstacles.Patched):
            return str(error.inner_exception)
        return f"the back end failed on it ({one_line(error.inner_exception)})"
    place = "".join(f", at {at.filename}:{at.lineno}" for at in (getattr(error, "real_stack", None) or [])[-1:])
    return f"torch.compile cannot make one graph of it ({cause}{place})"


def _fuse_blocks_within(part: nn.Module) -> None:
    for name, member in finding.blocks(part, vars(part)[STATE]):
        if STATE not in vars(member):
            install(member, name, options_of(part))
            vars(member)[INNER] = True


def _warn(part: nn.Module, obstacle: str) -> None:
    if INNER not in vars(part):
        warnings.warn(f"{standins.name_of(part)} runs unfused: {obstacle}", stacklevel=2)
