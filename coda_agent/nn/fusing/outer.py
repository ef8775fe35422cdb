"""A fused model under a `torch.compile` of the user's, which inlines our own and so would leave nothing fused.

A graph that has a fused part in it goes through our back end on its way to the user's. These functions are for Dynamo
to trace, and `comptime` runs its argument while it does.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch._dynamo.comptime import comptime
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._functorch.aot_autograd import make_boxed_func

from coda_agent.graph.backend import compile_graph
from coda_agent.nn.fusing import changes
from coda_agent.nn.fusing.options import OPTIONS, backend_options
from coda_agent.nn.logits import Logits
from coda_agent.nn.standins import Forward


def only_inlined(function: Forward) -> Forward:
    """If a graph break keeps Dynamo from inlining this function, it runs as if there were no outer torch.compile.

    Otherwise Dynamo would start again in the model's own functions, in pieces that we never see.
    """
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def use_back_end(part: nn.Module) -> None:
    library = getattr(part, OPTIONS)[1]  # noqa: F841
    comptime(_ask_for_regions)
    if _is_outer():
        changes.guard(part)
        comptime(_allow_writes_under_checkpointing)


def chunk_losses(head: nn.Module) -> None:
    changes.guard(head)
    comptime(_ask_for_losses)


@dataclass
class _Compiler:
    """Takes the place of one graph's compiler."""

    theirs: Callable[..., Any]
    options: dict[str, Any] | None = None  # for our back end, if the graph has a fused part
    chunks_losses: bool = False

    def __call__(self, graph_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        if self.chunks_losses:
            _chunk_losses(graph_module)
        chosen = _chosen(self.theirs)
        if isinstance(chosen, torch._TorchCompileInductorWrapper) and self.options is not None:
            return compile_graph(graph_module, example_inputs, options=chosen.config | self.options)
        if self.options is None or _is_ours(chosen):
            return self.theirs(graph_module, example_inputs)
        return compile_graph(graph_module, example_inputs, options=self.options, finish=self._finish)

    def _finish(self, graph_module: fx.GraphModule, example_inputs: Sequence[Any], **_: Any) -> Any:
        for node in graph_module.graph.nodes:  # our partitioner has obeyed these tags, and theirs must not
            node.meta.pop("recompute", None)
        # Checkpointing's operators that replay random numbers cannot be traced again. Only Inductor takes them.
        if any(getattr(node.target, "__name__", "").endswith("_rng_state") for node in graph_module.graph.nodes):
            return make_boxed_func(graph_module.forward)
        return make_boxed_func(self.theirs(graph_module, list(example_inputs)))


def _chosen(compiler: Any) -> Any:
    """The back end that the user gave, beneath PyTorch's wrappers."""
    inner = getattr(compiler, "_torchdynamo_orig_backend", None) or getattr(compiler, "compiler_fn", None)
    return compiler if inner is None else _chosen(inner)


def _is_ours(backend: Any) -> bool:
    return str(getattr(backend, "__module__", "")).startswith("coda_agent.")


def _compiler() -> _Compiler:
    """Of the graph that is being traced. DDP cuts a graph into pieces, and has a compiler of its own for those."""
    holder: Any = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    name = "compiler_fn"
    if hasattr(splitter := getattr(holder.compiler_fn, "__self__", None), "backend_compile_fn"):
        holder, name = splitter, "backend_compile_fn"
    if not isinstance(compiler := getattr(holder, name), _Compiler):
        setattr(holder, name, compiler := _Compiler(compiler))
    return compiler


@torch.compiler.assume_constant_result
def _is_outer() -> bool:
    return not _is_ours(_chosen(_compiler().theirs))


def _ask_for_regions(context: Any) -> None:
    _compiler().options = backend_options(context.get_local("library").as_python_constant())


def _allow_writes_under_checkpointing(context: Any) -> None:
    """transformers' attention sets and resets a global, for which Dynamo would not trace a checkpointed layer."""
    settings, output = torch._dynamo.config, context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if not settings.skip_fwd_side_effects_in_bwd_under_checkpoint:
        output.add_cleanup_hook(settings._make_closure_patcher(skip_fwd_side_effects_in_bwd_under_checkpoint=True)())


def _ask_for_losses(context: Any) -> None:
    _compiler().chunks_losses = True


def _chunk_losses(graph_module: fx.GraphModule) -> None:
    """Where a cross-entropy alone reads a linear map's result, through steps that each have one reader."""
    for node in graph_module.graph.find_nodes(op="call_function", target=F.cross_entropy, sort=False):
        steps, at = list[Any](), node.args[0] if node.args else None
        while isinstance(at, fx.Node) and at.args and len(_readers(at)) == 1:
            if at.target is torch._C._nn.linear and not at.kwargs:
                node.target, node.args = _cross_entropy, (at.args, steps, *node.args)
                break
            steps.insert(0, (getattr(at.target, "__name__", at.target), at.args[1:], at.kwargs, at))
            at = at.args[0]
    graph_module.recompile()


def _readers(node: fx.Node) -> list[fx.Node]:
    """Not those that only ask for a size."""
    return [user for user in node.users if user.target not in ("size", "dim", "numel", getattr)]


def _cross_entropy(operands: Sequence[Any], steps: Sequence[Any], dense: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """AOTAutograd traces this, and drops the `dense` logits if they go unread."""
    first = Logits.of(*operands)
    logits = functools.reduce(lambda so_far, step: so_far and so_far.then(*step), steps, first)
    loss = logits.cross_entropy(*args, **kwargs) if logits else None
    return F.cross_entropy(dense, *args, **kwargs) if loss is None else loss
