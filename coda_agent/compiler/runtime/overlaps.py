"""Refuses a written argument that shares memory with itself or with another. Tiles run in any order, and would race."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_agent.errors import InputError
from coda_agent.primitives.ir import Argument, parts_of, quantization_of
from coda_agent.primitives.strides import Region

_overlap = functools.lru_cache(maxsize=1024)(Region.meets)


def _region(tensor: Tensor) -> Region:
    return Region(_traced(tensor.shape), _traced(tensor.itemsize * n for n in tensor.stride()), tensor.itemsize)


class OverlapChecker:
    """For calls on tensors that differ from these only in their addresses."""

    def __init__(self, arguments: Sequence[Argument], written: Sequence[int]) -> None:
        regions: dict[tuple[int, int | None], Region] = {}
        for slot, argument in enumerate(arguments):
            if quantization_of(argument):
                regions |= {(slot, index): _region(part) for index, part in enumerate(parts_of(argument))}
            elif isinstance(argument, Tensor):
                regions[slot, None] = _region(argument)
        self._pairs = [
            (slot, other, part, -theirs.span, regions[slot, None].span, regions[slot, None], theirs)
            for slot in written
            for (other, part), theirs in regions.items()
            if other != slot
        ]

    def check(self, addresses: Sequence[Any]) -> None:
        for slot, other, part, least, most, ours, theirs in self._pairs:
            distance = (addresses[other] if part is None else addresses[other][part]) - addresses[slot]
            if least < distance < most and _overlap(ours, theirs, distance):
                raise _refusal(slot, f"argument {other + 1}")


def check_apart(arguments: Sequence[Any], written: Collection[int]) -> None:
    """For a call whose kernels will get copies, or is being traced. It goes by storages, which need no address."""
    for slot in written:
        check_distinct(arguments, [slot])
        ours = arguments[slot]
        for other, theirs in enumerate(arguments):
            shared = isinstance(theirs, Tensor) and torch._C._is_alias_of(ours, theirs)  # type: ignore[attr-defined]
            if shared and other != slot:
                start, their_start = _traced(x.storage_offset() * x.itemsize for x in (ours, theirs))
                if _overlap(_region(ours), _region(theirs), their_start - start):
                    raise _refusal(slot, f"argument {other + 1}")


def check_distinct(arguments: Sequence[Any], written: Sequence[int]) -> None:
    """Two entries that coincide first differ along some axis, so its first slice meets one of its later ones."""
    for slot in written:
        shape, strides, itemsize = _region(arguments[slot])
        for axis in range(len(shape) if all(shape) else 0):
            first, later = (Region((n, *shape[axis + 1 :]), strides[axis:], itemsize) for n in (1, shape[axis] - 1))
            if _overlap(first, later, strides[axis]):
                raise _refusal(slot, "itself, as an expanded tensor does")


def _traced(sizes: Iterable[Any]) -> tuple[int, ...]:
    """A symbolic size has its value in the call that is being traced. One that depends on data counts as 0."""
    return tuple(size.node.hint or 0 if isinstance(size, torch.SymInt) else size for size in sizes)


def _refusal(slot: int, other: str) -> InputError:
    return InputError(f"the program writes argument {slot + 1}, whose memory overlaps {other}: pass a clone")
