"""The partial results that a reduction leaves in memory, for a later kernel to finish."""

from collections.abc import Callable, Sequence

import torch

from coda_agent.compiler.device.statistics import traits_of
from coda_agent.compiler.emit.maps import literal
from coda_agent.compiler.emit.source import Parameters
from coda_agent.compiler.memory import Memory, Strided
from coda_agent.primitives.ir import Reduction, Statistic


def allocate(memory: Memory, reduction: Reduction, parts: int, results: int, parts_last: bool = False) -> Strided:
    fields = traits_of(reduction.statistic).words
    tensor = memory.allocate((fields, results, parts) if parts_last else (fields, parts, results), torch.float32)
    memory.partials[reduction] = tensor.transposed() if parts_last else tensor
    return memory.partials[reduction]


def pointer(tensor: Strided, parameters: Parameters) -> tuple[str, str]:
    """The first field's address and the step to the next field. Neither is specialized to the number of rows."""
    name = parameters.pointer("partials", tensor)
    return name, parameters.stride(f"{name}_field", tensor.strides[0], aligned=False)


def store(tensor: Strided, parameters: Parameters, fields: str, part: str, result: str, mask: str) -> str:
    name, field = pointer(tensor, parameters)
    stride = parameters.stride(f"{name}_part", tensor.strides[1], aligned=False)
    return f"statistics.store_fields({name} + {part} * {stride} + {result}, {fields}, {field}, {mask})"


def load(statistic: Statistic, address: str, field: str, mask: str) -> str:
    """The fields at these addresses, and those of no elements outside the mask."""
    return f"statistics.load_fields({address}, {field}, {mask}, {_identity(statistic)})"


def blank(statistic: Statistic, results: int) -> str:
    """The fields of no elements."""
    return f"statistics.blank_fields({results}, {_identity(statistic)})"


def _identity(statistic: Statistic) -> str:
    return "(" + "".join(f"{literal(number)}, " for number in traits_of(statistic).identity).removesuffix(" ") + ")"


def fields_of(statistic: Statistic, operands: Sequence[str], positions: Callable[[], str], mask: str | None) -> str:
    """The first step. Positions are worked out only for a statistic that takes them."""
    return step(statistic, "fields", *operands, *([positions()] if traits_of(statistic).positions else []), mask)


def step(statistic: Statistic, name: str, *arguments: object) -> str:
    arguments += statistic.options if name in ("fields", "result") else ()
    return f"statistics.{statistic.name}_{name}({', '.join(map(str, arguments))})"
