"""Shapes to check at, derived from the first timed one."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import torch

from coda_agent.tasks.arguments import draw_declared
from coda_agent.tasks.code import TaskCodeError
from coda_agent.tasks.inputs import Experts
from coda_agent.tasks.model import Task
from coda_agent.tasks.sizes import Size, SizeError, Sizes

Kind = Literal["small", "one_row", "ragged", "aligned"]

_COUNT = 16  # a size up to this is a count, of heads or experts say, and is not grown to span tiles
_HEAD = 256  # a size up to this may be the width of a head or a group: it stays even, and no wider than this
_CHEAP_ELEMENTS = 2**20


@dataclass(frozen=True)
class _Scale:
    sizes: range
    extent: int  # the most that a dimension made of several sizes should come to
    alignment: int = 1


_SMALL = _Scale(range(19, 62), extent=128)
_SCALES = {
    "small": _SMALL,
    "one_row": _SMALL,
    "ragged": _Scale(range(131, 300), extent=400),
    "aligned": _Scale(range(520, 1000), extent=1300, alignment=8),
}


def derive_shape(task: Task, kind: Kind, seed: int = 0) -> Sizes | None:
    """Sizes of that kind that the reference accepts, distinct where they can be. Only `one_row` may not exist."""
    sizes = _wanted(task, _SCALES[kind], random.Random(f"{kind} {seed}"))
    if not accepts(task, sizes):
        sizes = _repaired(task, sizes, _SCALES[kind].alignment)
    if kind != "one_row":
        return sizes
    rows = [name for name in _row_names(task) if name in _free(task) and task.multiple_of.get(name, 1) == 1]
    sizes = sizes | dict.fromkeys(rows, 1)
    return sizes if rows and accepts(task, sizes) else None


def small_shape(task: Task) -> Sizes:
    sizes = derive_shape(task, "small")
    assert sizes is not None
    return sizes


def tokens_of(task: Task, sizes: Sizes) -> int:
    """How many rows the first matrix of activations has."""
    return math.prod(task.bind(sizes)[name] for name in _row_names(task))


def with_tokens(task: Task, count: int, sizes: Sizes | None = None) -> Sizes:
    """The sizes, by default the first timed ones, with as near that many tokens as the task allows.

    Of several sizes, such as a batch and a length, each keeps what it has in common with the count, and the largest
    takes the rest.
    """
    sizes = sizes or task.shapes[0]
    free = [name for name in _free(task) if name in _row_names(task)]
    changed = sizes | dict.fromkeys(free, 1)
    for name in free:
        rest = max(1, round((count / tokens_of(task, changed)) ** (1 / _row_names(task).count(name))))
        changed[name] = _round(rest if name == free[-1] else math.gcd(rest, sizes[name]), task.multiple_of.get(name, 1))
    return changed


def accepts(task: Task, sizes: Sizes) -> bool:
    """Whether the reference runs at these sizes."""
    return _refusal(task, sizes) is None


def _free(task: Task) -> list[str]:
    """The sizes that may change, smallest first. A size timed at 1 is there to broadcast."""
    timed = task.shapes[0]
    return sorted((name for name in timed if name not in task.fixed and timed[name] > 1), key=timed.__getitem__)


def _row_names(task: Task) -> list[str]:
    matrices = sorted((t for t in task.tensors if len(t.shape) > 1), key=lambda tensor: tensor.values == "weight")
    return [name for matrix in matrices[:1] for size in matrix.shape[:-1] for name in size.names]


def _wanted(task: Task, scale: _Scale, rng: random.Random) -> Sizes:
    sizes, free = dict(task.shapes[0]), _free(task)
    # In the timed order, so that a table as long as the sequence stays so.
    for name, target in zip(free, sorted(rng.choices(scale.sizes, k=len(free))), strict=True):
        if sizes[name] <= _COUNT:
            target = rng.randint(sizes[name] // 2 + 1, sizes[name])
        elif sizes[name] <= _HEAD < target:
            target = rng.randint(_HEAD // 2 + 8, _HEAD - 40)
        sizes[name] = target
    experts = _few_experts(task, sizes, scale, rng)
    for tensor in task.tensors:
        for size in tensor.shape:
            if str(size) not in size.names:
                _shrink(task, sizes, [size], scale.extent, evenly=True)
        if len(tensor.shape) > 2 and tensor.shape[0] not in experts:  # few batches, each of several tiles
            _shrink(task, sizes, tensor.shape[:-1], scale.extent, evenly=False)
    taken = {sizes[name] for name in sizes if name not in free}
    for name in free:
        sizes[name] = _ragged(task, name, sizes[name], scale.alignment, taken)
        taken.add(sizes[name])
    return sizes


def _few_experts(task: Task, sizes: Sizes, scale: _Scale, rng: random.Random) -> list[Size]:
    """Lowers each number of experts to a few more than a token has, so that each gets several tiles. Returns them."""
    timed, counts = task.bind(task.shapes[0]), []
    for tensor in task.tensors:
        if isinstance(tensor.values, Experts):
            counts.append(count := tensor.values.limit)
            if str(count) in _free(task):
                sizes[str(count)] = min(count.at(timed), tensor.shape_at(timed)[-1] + rng.randint(2, 5))
            _shrink(task, sizes, tensor.shape, 2 * scale.extent, evenly=True)
    return counts


def _shrink(task: Task, sizes: Sizes, dimensions: Sequence[Size], extent: int, evenly: bool) -> None:
    """Lowers the free sizes in a product of dimensions until it is within the extent, or they are all 2."""
    names = [name for name in _free(task) if any(name in size.names for size in dimensions)]
    while names := [name for name in names if sizes[name] > 2]:
        try:
            if math.prod(size.fraction_at(task.bind(sizes)) for size in dimensions) <= extent:
                return
        except SizeError:
            return
        name = max(names, key=sizes.__getitem__) if evenly else names[0]
        sizes[name] -= max(1, sizes[name] // 16)


def _ragged(task: Task, name: str, target: int, alignment: int, taken: set[int]) -> int:
    """The first allowed size from about `target` up that is not taken. A small step gives an odd multiple of it."""
    timed, declared = task.shapes[0][name], task.multiple_of.get(name, 1)
    step = declared
    if target > 4:
        step = math.lcm(step, alignment, 2 if _COUNT < timed <= _HEAD and timed % 2 == 0 else 1)
    size = max(_round(target, step), min(2 * declared, timed))  # one group alone would pass for a whole row
    while size in taken or (size > _COUNT and step <= 8 and size // step % 2 == 0):
        size += step
    return size


def _round(size: int, step: int) -> int:
    return max(1, round(size / step)) * step


def _refusal(task: Task, sizes: Sizes) -> SizeError | TaskCodeError | None:
    """Tries the reference at a shape: on real tensors where that is cheap, else on meta tensors."""
    try:
        elements = sum(math.prod(tensor.shape_at(task.bind(sizes))) for tensor in task.tensors)
        if elements > _CHEAP_ELEMENTS and _runs_on_meta(task):
            task.code.outputs(*task.placeholders(sizes))
        elif elements <= 16 * _CHEAP_ELEMENTS:
            generator = torch.Generator().manual_seed(0)
            task.code.outputs(*draw_declared(task, sizes, generator, "normal", vary_scalars=False))
    except (SizeError, TaskCodeError) as error:
        return error
    return None


@lru_cache(maxsize=64)
def _runs_on_meta(task: Task) -> bool:
    """False for a reference that reads its inputs' values, such as a loop over experts, and for a broken one."""
    try:
        task.code.outputs(*task.placeholders(task.shapes[0]))
    except TaskCodeError:
        return False
    return True


def _repaired(task: Task, wanted: Sizes, alignment: int) -> Sizes:
    """For a reference that needs a divisibility or an equality that the task does not declare.

    Finds some shape that it accepts, then moves each size as near to the wanted one as it allows.
    """
    timed, free = task.shapes[0], _free(task)
    starts = [*_round_shapes(task, wanted), dict(timed)]
    if not _runs_on_meta(task):  # it may be simply broken, and each try is a real run
        starts = [sizes for sizes in starts if all(sizes[name] <= max(_HEAD, 2 * wanted[name]) for name in free)]
    sizes = next((sizes for sizes in starts if accepts(task, sizes)), None)
    if sizes is None:
        errors = (error for sizes in (wanted, *starts) if isinstance(error := _refusal(task, sizes), TaskCodeError))
        raise next(errors, task.code.error("takes no small shape; declare `multiple_of` or `fixed` sizes"))
    equal = [[name for name in free if timed[name] == value] for value in dict.fromkeys(map(timed.get, free))]
    for names in [*(group for group in equal if len(group) > 1), *([name] for name in free)]:
        name = names[0]
        base = math.lcm(*(task.multiple_of.get(name, 1) for name in names), math.gcd(alignment, wanted[name]))
        steps = [step for step in range(base, min(timed[name], 4096) + 1, base) if timed[name] % step == 0]
        for value in dict.fromkeys(_round(wanted[name], step) for step in (base, *steps)):
            moved = sizes | dict.fromkeys(names, value)
            if moved == sizes or accepts(task, moved):
                sizes = moved
                break
    return sizes


def _round_shapes(task: Task, wanted: Sizes) -> Iterator[Sizes]:
    """Ever rounder shapes: near the wanted one, with the timed sizes' odd factors too, and with all sizes equal."""
    timed, free = task.shapes[0], _free(task)
    odd_parts = {name: timed[name] // (timed[name] & -timed[name]) for name in free}
    for roundness in (2**power for power in range(1, 13)):
        steps = {name: math.lcm(task.multiple_of.get(name, 1), math.gcd(timed[name], roundness)) for name in free}
        yield wanted | {name: _round(wanted[name], steps[name]) for name in free}
        yield wanted | {name: _round(wanted[name], math.lcm(steps[name], odd_parts[name])) for name in free}
        yield wanted | {name: math.lcm(task.multiple_of.get(name, 1), min(timed[name], roundness)) for name in free}
