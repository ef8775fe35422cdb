"""A program's outputs as empty tensors, for torch.compile, whose sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_agent.primitives import Syntax, verify
from coda_agent.primitives.forms import Opaque
from coda_agent.primitives.ir import Program, described
from coda_agent.primitives.saving import saving
from coda_agent.primitives.sizes import Size


def verified(syntax: Syntax, arguments: Sequence[Any]) -> Program:
    return verify(syntax, list(map(described, arguments)))


def empty_outputs(syntax: Syntax, arguments: Sequence[Any], saved: Sequence[str] = ()) -> list[Tensor]:
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    traced: Any = next((size for x in tensors for size in x.shape if isinstance(size, torch.SymInt)), None)
    outputs = saving(verified(syntax, arguments), saved).outputs

    def theirs(size: int) -> Any:
        if traced is None or not isinstance(size, Size):
            return size
        if size.formula.has(Opaque):  # PyTorch has no such formula, so the graph is for these sizes alone
            for argument_size in (each for x in tensors for each in x.shape):
                int(argument_size)
            return int(size)
        return traced.node.shape_env.create_symintnode(size.formula, hint=None)

    return [tensors[0].new_empty(list(map(theirs, view.shape)), dtype=view.dtype) for view in outputs]
