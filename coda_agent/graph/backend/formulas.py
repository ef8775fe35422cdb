"""Works out each element of a tensor that depends on sizes alone, as a formula of its indices."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

Formula = Callable[[Sequence[Any]], Any]  # from an index for each dimension, to an integer or a truth in SymPy

aten = torch.ops.aten
_NUMBERS = {aten.add: operator.add, aten.sub: operator.sub, aten.mul: operator.mul, aten.eq: sympy.Eq}
_NUMBERS |= {aten.ne: sympy.Ne, aten.lt: sympy.Lt, aten.le: sympy.Le, aten.gt: sympy.Gt, aten.ge: sympy.Ge}
_TRUTHS = {aten.bitwise_and: sympy.And, aten.logical_and: sympy.And}
_LARGEST = 2**31  # a constant such as `sys.maxsize` may overflow, and a formula never does


class NoFormula(Exception):
    pass


def size_of(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class Formulas(TorchDispatchMode):
    """Follows the operators that run under it. Only truths and 64-bit integers have formulas."""

    def __init__(self) -> None:
        super().__init__()
        self._known: Any = WeakIdKeyDictionary()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            if result.dtype not in (torch.int64, torch.bool) or op._schema.is_mutable or "alpha" in (kwargs or {}):
                raise NoFormula
            self._known[result] = self._formula(op.overloadpacket, result, args)
        return result

    def at(self, value: Any, index: Sequence[Any]) -> Any:
        """An element of a tensor or of a number, as it is broadcast."""
        if isinstance(value, torch.SymInt) or (isinstance(value, int) and abs(value) <= _LARGEST):
            return size_of(value)
        if not isinstance(value, Tensor) or value not in self._known:
            raise NoFormula
        pairs = zip(value.shape, index[len(index) - value.ndim :], strict=True)
        return self._known[value]([sympy.S.Zero if statically_known_true(size == 1) else i for size, i in pairs])

    def _formula(self, op: Any, result: Tensor, args: Sequence[Any]) -> Formula:
        at, truths = self.at, [isinstance(x, Tensor) and x.dtype == torch.bool for x in args]
        match op, args:
            case aten.arange, ([_] | [_, _]):
                return lambda index: index[0] + at(args[0] if len(args) == 2 else 0, ())
            case ((aten.ones | aten.new_ones), _) if result.dtype == torch.bool:
                return lambda index: sympy.true
            case ((aten.expand | aten.alias | aten.clone | aten._to_copy), [x, *_]) if x.dtype == result.dtype:
                return lambda index: at(x, index)
            case aten.unsqueeze, [x, dim]:
                return lambda index: at(x, [i for d, i in enumerate(index) if d != dim % result.ndim])
            case aten.slice, [x, dim, start, *rest] if len(rest) < 2 and (
                start is None or at(start, ()).is_nonnegative
            ):
                return lambda index: at(x, _moved(index, dim, 0 if start is None else at(start, ())))
            case aten.tril, [x] if all(truths):
                return lambda index: sympy.And(at(x, index), index[-1] <= index[-2])
            case aten.index, [x, [*picks]] if len(picks) == x.ndim:
                return lambda index: at(x, [_natural(at(pick, index)) for pick in picks])
            case aten.cat, [[first, second], dim] if first.ndim == second.ndim:
                return self._joined(first, second, dim)
            case aten.cumsum, [x, _] if at(x, indices(x.ndim)) in (sympy.false, 0):
                return lambda index: sympy.S.Zero
            case _, [x, y] if function := (_TRUTHS if all(truths) else {} if any(truths) else _NUMBERS).get(op):
                return lambda index: function(at(x, index), at(y, index))
        raise NoFormula

    def _joined(self, first: Tensor, second: Tensor, dim: int) -> Formula:
        """The second part's formula must go on through the first."""

        def formula(index: Sequence[Any]) -> Any:
            return self.at(second, _moved(index, dim, -size_of(first.shape[dim])))

        within = [0 if size_of(size) == 1 else i for size, i in zip(first.shape, indices(first.ndim), strict=True)]
        if formula(within) != self.at(first, within):
            raise NoFormula
        return formula


def indices(count: int) -> list[Any]:
    return [sympy.Dummy(integer=True, nonnegative=True) for _ in range(count)]


def _moved(index: Sequence[Any], dim: int, by: Any) -> list[Any]:
    return [i + by if d == dim % len(index) else i for d, i in enumerate(index)]


def _natural(index: Any) -> Any:
    """A negative index would count from the end, and a truth would select."""
    if not (isinstance(index, sympy.Expr) and index.is_nonnegative):
        raise NoFormula
    return index
