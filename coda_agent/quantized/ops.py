"""An op that is handed quantized weights as they are. Exported modules import it from here."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_agent.compiler.runtime.ops import Op, ProgramOp
from coda_agent.primitives.ir import Quantization
from coda_agent.quantized.formats import CODE_DTYPES, dtype_of, part_names
from coda_agent.quantized.tensor import QuantizedTensor

_FORMATS = [(format, nested) for nested in (False, True) for format in CODE_DTYPES]
_ROUNDINGS = None, torch.bfloat16, torch.float16
_NUMBERS = 6  # that describe one weight


class QuantizedProgramOp(ProgramOp):
    """A compiled graph holds only plain tensors, so there a call with such a weight is one to a second op, on parts."""

    @staticmethod
    def adopt(op: Op) -> None:
        """The second op has the same parameters, with a weight's codes in its place. Two more describe the weights."""
        on_parts = torch.library.custom_op(
            f"{op._name}_on_parts",
            lambda *flat: op._dispatched(*_joined(QuantizedTensor, *flat)),
            mutates_args=op._mutated,
            schema=f"(Tensor[] factors, SymInt[] numbers, {str(op._schema).partition('(')[2]}",
        )
        on_parts.register_fake(lambda *flat: op._op(*_joined(_blank, *flat)))
        op._op.register_torch_dispatch(QuantizedTensor, lambda cls, func, types, args, _: on_parts(*_flattened(args)))


def _flattened(arguments: Sequence[Any]) -> tuple[Any, ...]:
    plain, factors, numbers = list(arguments), list[Tensor](), list[int]()
    for at, weight in enumerate(arguments):
        if isinstance(weight, QuantizedTensor):
            held, (plain[at], *own) = weight.quantization, weight.parts()
            factors += own
            numbers += (
                at,
                *weight.shape[-2:],
                _FORMATS.index((held.format, held.nested)),
                held.group,
                _ROUNDINGS.index(held.rounded_to),
            )
    return factors, numbers, *plain


def _joined(weight: Callable[..., Tensor], factors: list[Tensor], numbers: list[int], *plain: Any) -> list[Any]:
    arguments, remaining = list(plain), iter(factors)
    for first in range(0, len(numbers), _NUMBERS):
        at, rows, depth, format, group, rounding = numbers[first : first + _NUMBERS]
        held = Quantization(_FORMATS[format][0], group, _ROUNDINGS[rounding], _FORMATS[format][1])
        parts = [plain[at], *(next(remaining) for _ in part_names(held)[1:])]
        arguments[at] = weight(parts, (*plain[at].shape[:-3], rows, depth), held)
    return arguments


def _blank(parts: Sequence[Tensor], shape: Sequence[int], held: Quantization) -> Tensor:
    return parts[1].new_empty(shape, dtype=dtype_of(parts, held))
