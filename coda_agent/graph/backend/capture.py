"""The graphs that compiling a model would cut into regions, got without changing the model or making any code."""

import contextlib
import copy
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from coda_agent.graph.backend import inductor
from coda_agent.graph.backend.inductor import Pass

_NO_LIMIT = {"recompile_limit": 1 << 16, "accumulated_recompile_limit": 1 << 16}


@dataclass(frozen=True)
class Captured:
    graphs: list[tuple[Pass, fx.GraphModule]]  # one that runs twice is listed twice
    breaks: list[str]  # where each graph break is, and Dynamo's reason
    is_real: bool  # whether the tensors have values


def graphs(model: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> list[tuple[Pass, fx.GraphModule]]:
    return capture(model, inputs, keywords, {}).graphs


def capture(
    model: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], settings: Mapping[str, Any]
) -> Captured:
    """One call, in the present mode of autograd and autocast.

    PyTorch's own kernels run the forward pass, on copies of the inputs and buffers. If any tensor is fake or on the
    meta device, all become fake, and nothing runs.
    """
    found: list[tuple[Pass, fx.GraphModule]] = []
    breaks: dict[str, None] = {}
    compiled: set[types.CodeType] = set()

    def backend(graph_module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        own: list[tuple[Pass, fx.GraphModule]] = []
        compiled.add(InstructionTranslator.current_tx().f_code)
        ending: Any = getattr(graph_module, "compile_subgraph_reason", None)
        if ending and ending.graph_break and ending.user_stack:
            frame = ending.user_stack[-1]
            breaks[f"{frame.filename}:{frame.lineno}: {ending.reason.strip().splitlines()[0]}"] = None
        run = inductor.compile_with(
            graph_module, example_inputs, lambda some: own.extend(some.items()), "", settings, _uncompiled
        )

        def counted(*arguments: Any) -> Any:
            found.extend(own)
            return run(*arguments)

        return counted

    def call(*inputs: Any, **keywords: Any) -> Any:
        return model(*inputs, **keywords)

    try:
        with _borrowed(model, (inputs, keywords)) as (inputs, keywords), torch._dynamo.config.patch(_NO_LIMIT):
            torch.compile(call, backend=backend, dynamic=False)(*inputs, **keywords)
            return Captured(found, list(breaks), not active_fake_mode())
    finally:
        # Dynamo allows a function only a few graphs, and ours must not use those up.
        for code in {call.__code__, *compiled}:
            torch._dynamo.eval_frame.reset_code(code)


def _uncompiled(graph: fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Callable[..., Any]:
    """It writes into no input, since that may be a buffer of a model which we reach only through a function."""

    class Harmless(fx.Interpreter):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            return args[1] if target is torch.ops.aten.copy_.default else super().call_function(target, args, kwargs)

    return make_boxed_func(Harmless(graph).run)


@contextlib.contextmanager
def _borrowed(model: Callable[..., Any], arguments: Any) -> Iterator[Any]:
    """Gives stand-ins for the arguments. The model's state and the generators' are put back afterwards."""
    owners = [getattr(model, "__self__", model), *tree_leaves(arguments)]
    modules = {module for owner in owners if isinstance(owner, nn.Module) for module in owner.modules()}
    tables: list[Any] = [table for module in modules for table in (vars(module), module._parameters, module._buffers)]
    saved = [dict(table) for table in tables]
    tensors = [x for x in (*owners, *(x for table in tables for x in table.values())) if isinstance(x, Tensor)]
    mode = active_fake_mode() or next((x.fake_mode for x in tensors if isinstance(x, FakeTensor)), None)
    if not mode and any(x.is_meta for x in tensors):
        mode = FakeTensorMode(allow_non_fake_inputs=True)
    stand_ins = _StandIns(mode)
    gpus = [] if mode else sorted({x.device.index for x in tensors if x.is_cuda})
    try:
        for table in tables:
            table.update({name: stand_ins.of(x) for name, x in table.items() if isinstance(x, Tensor)})
        arguments = tree_map(stand_ins.of, arguments)
        with torch.random.fork_rng(gpus), mode or contextlib.nullcontext():
            yield arguments
    finally:
        for table, before in zip(tables, saved, strict=True):
            table.clear()
            table.update(before)


class _StandIns(TorchFunctionMode):
    """Copies any argument, since an object may have state too, as a cache of keys and values does."""

    def __init__(self, mode: FakeTensorMode | None) -> None:
        super().__init__()
        self.mode, self.made = mode, dict[int, Any]()

    def of(self, x: Any) -> Any:
        if not isinstance(x, Tensor | nn.Module):
            with contextlib.suppress(TypeError), self:  # a lock or a file, for one, cannot be copied
                return copy.deepcopy(x, self.made)
        if isinstance(x, Tensor) and id(x) not in self.made:
            self.made[id(x)] = _fake(x, self.mode) if self.mode else x if isinstance(x, nn.Parameter) else x.clone()
        return self.made[id(x)] if isinstance(x, Tensor) else x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """PyTorch's own deep copy refuses a tensor that has a history."""
        return self.of(args[0]) if function is Tensor.__deepcopy__ else function(*args, **kwargs or {})


def _fake(x: Tensor, mode: FakeTensorMode) -> Tensor:
    """The meta device has no autocast and no fused attention, so its tensors pass for those of a real one."""
    if isinstance(x, FakeTensor) and not x.is_meta:
        return x
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with mode:
        fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
    return nn.Parameter(fake, x.requires_grad) if isinstance(x, nn.Parameter) else fake.requires_grad_(x.requires_grad)
