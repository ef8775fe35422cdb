"""Watches a reference or a program run, for comparisons and clamps that its inputs take only one way."""

import math
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from coda_agent.primitives.ir import CONSTANT, Node
from coda_agent.tasks.code import Code

# By their names in PyTorch and in the language.
_COMPARISONS = {
    **dict.fromkeys(["gt", "greater", "le", "less_equal"], torch.gt),
    **dict.fromkeys(["lt", "less", "ge", "greater_equal"], torch.lt),
    **dict.fromkeys(["eq", "equal", "ne", "not_equal"], torch.eq),
}
_BOUNDS = ("clamp", "clamp_min", "clamp_max", "hardtanh", "minimum", "maximum", "fmin", "fmax")
_KINKS_AT_ZERO = ("relu", "leaky_relu", "elu", "abs", "sign")
_TESTS_FOR_NAN = ("isnan", "isinf", "isposinf", "isneginf", "nan_to_num", "nansum")
_EXPONENTIALS = ("exp", "exp2", "expm1", "sinh", "cosh", "_softmax", "_log_softmax", "logsumexp")
LARGEST_LOGIT = 2.0**20  # beyond it, the last bits of a logit are too coarse for `exp`


@dataclass
class Branches:
    """For each branch, by its line, name and place among its like, the ways that it went."""

    ways: dict[tuple[int, str, int], set[bool]] = field(default_factory=dict)
    thresholds: set[float] = field(default_factory=set)
    constants: set[float] = field(default_factory=set)  # all of a program's numbers
    _met: Counter[tuple[int, str]] = field(default_factory=Counter)

    def meet(self, line: int, name: str, operands: Sequence[Any]) -> None:
        for x, threshold in _compared(name, operands):
            constants = [side.item() for side in (threshold, x) if side.numel() == 1][:1]
            self.thresholds |= {float(number) for number in constants if number and math.isfinite(number)}
            if not x.is_floating_point() or any(map(math.isinf, constants)):
                continue  # integers are indices and counts, which other probes cover
            if name in _COMPARISONS:
                taken = _COMPARISONS[name](x, threshold)
                ways = {True: taken.any(), False: not taken.all()}
            else:
                ways = {True: (x > threshold).any(), False: (x < threshold).any()}
            self._met[line, name] += 1
            self.ways[line, name, self._met[line, name]] = {way for way, went in ways.items() if went}

    def meet_node(self, node: Node, operands: Sequence[Tensor]) -> None:
        self.constants |= {float(x.attribute) for x in node.operands if x.op is CONSTANT}
        self.meet(node.line, node.op.name, operands)

    def add(self, other: "Branches") -> None:
        self.thresholds |= other.thresholds
        self.constants |= other.constants
        self.ways |= {place: ways | self.ways.get(place, set()) for place, ways in other.ways.items()}

    @property
    def one_way(self) -> list[str]:
        places = (f"`{name}` at line {line}" for (line, name, _), ways in self.ways.items() if len(ways) < 2)
        return list(dict.fromkeys(places))


class ReferenceWatcher(TorchDispatchMode):
    """Also notes the largest element of any product, and whether an operator was taken outside its domain."""

    def __init__(self, code: Code) -> None:
        super().__init__()
        self._code, self.branches = code, Branches()
        self.largest_product, self.out_of_range = 0.0, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.rstrip("_")
        if next(_compared(name, args), None):
            self.branches.meet(
                next(self._code.lines_in(traceback.walk_stack(None)), self._code.definition.lineno), name, args
            )
        result = func(*args, **kwargs or {})
        if name in ("mm", "bmm") and result.numel():
            self.largest_product = max(self.largest_product, result.abs().nan_to_num(0, 0).max().item())
        elif name in _EXPONENTIALS:
            self.out_of_range |= self.largest_product > LARGEST_LOGIT or bool(result.isposinf().any())
        elif name in ("clamp", "hardtanh") and [type(bound) for bound in args[1:]] == [float, float]:
            self.out_of_range |= args[1] > args[2]
        elif name == "_to_copy" and result.dtype != torch.bool and not result.is_floating_point():
            # A float beyond an integer dtype's range has no defined result.
            self.out_of_range |= args[0].is_floating_point() and not ((args[0] - result).abs() < 1).all()
        return result


def _compared(name: str, operands: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor]]:
    """Each value that an operator branches on, with its threshold. A default threshold is one that any input meets."""
    if not operands or not isinstance(x := operands[0], Tensor) or x.is_complex() or x.dtype.itemsize == 1:
        return
    rest = list(operands[1:])
    if name in _KINKS_AT_ZERO:
        rest = [0.0]
    elif name in _TESTS_FOR_NAN:
        x, rest = x.isfinite().double() - 0.5, [0.0]
    elif name == "softplus" and len(rest) == 2:
        x, rest = x * rest[0], rest[1:]
    elif name in ("hardshrink", "softshrink"):
        x = x.abs()
    elif name in ("huber_loss", "smooth_l1_loss"):
        x, rest = (x - rest[0]).abs(), rest[2:]
    elif name == "threshold":
        rest = rest[:1]
    elif name not in _COMPARISONS and name not in _BOUNDS:
        return
    yield from (
        (x, y if isinstance(y, Tensor) else torch.tensor(y, dtype=torch.float64)) for y in rest if y is not None
    )
