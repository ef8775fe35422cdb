"""With `dynamic=True`, Dynamo makes a variable of every float that a model reads, such as a norm's epsilon.

Each would reach a region as an fp64 tensor on the CPU, which cuts it apart and changes its key. So a float is a
constant, under a guard, until it is seen to change. That is what Dynamo does without `dynamic=True`.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator, TensorifyState

_FIRST_VALUES: dict[CodeType, dict[str, float]] = defaultdict(dict)  # by the names of Dynamo's symbols


@contextmanager
def steady_floats_fixed(graph_module: fx.GraphModule) -> Iterator[None]:
    """If it has any, Dynamo traces the function again, as it does for the floats that PyTorch itself must fix."""
    dynamic = not torch._dynamo.config.assume_static_by_default
    first = _FIRST_VALUES[InstructionTranslator.current_tx().f_code] if dynamic else {}
    steady = set()
    for node in graph_module.graph.find_nodes(op="placeholder") if dynamic else ():
        number = getattr(node.meta.get("example_value"), "item_memo", None)
        if isinstance(number, torch.SymFloat) and (value := number.node.hint) is not None:
            name = str(number.node._expr)
            if first.setdefault(name, value) == value:
                steady.add(name)
    if not steady <= TensorifyState.force_specializations:
        TensorifyState.force_specializations |= steady
        raise TensorifyScalarRestartAnalysis
    yield
    TensorifyState.force_specializations -= first.keys()  # Dynamo would keep them fixed for every later graph
