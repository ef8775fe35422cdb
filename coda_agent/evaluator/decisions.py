"""A reference *decides* where it rounds a value, compares two, or puts many in order, as argmax and top-k do.

A decision that is within rounding of going another way may go that way. So an element that differs from the
reference's is still right if the reference gives it too, in some run whose close decisions fall otherwise.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from coda_agent.primitives.comparison import (
    ALGEBRA_LIMIT,
    NUDGE,
    PERTURBED_RUNS,
    UNDERFLOW,
    deviation,
    rounding_factors,
    roundoff,
)
from coda_agent.primitives.reductions import MAX_TOP
from coda_agent.quantized.tensor import dequantized
from coda_agent.tasks import Task
from coda_agent.tasks.inputs import Argument
from coda_agent.tasks.precision import exact_results
from coda_agent.tasks.traits import TO_WHOLE_NUMBERS, traits

_RUNS = 64  # a runner-up wins in one run of four, so it is missed once in 10^8
_SUM_REACH = 3  # widths of the sampled range by which a sum over many close decisions may lie outside it
_RUNNERS_UP = 3
_FP32_REACH = 2.0**-22
_ORDERINGS = ("argmax", "argmin", "max.dim", "min.dim", "topk", "sort", "sort.stable")
_COMPARISONS = ("gt", "ge", "lt", "le", "eq", "ne")

Place = tuple[str, int]  # a kind of decision, and how many of that kind the run has met


@dataclass(frozen=True)
class _Lean:
    """How the close decisions of one run fall. Each value moves up with probability `upwards`, or else down.

    With a `tie`, values that are put in order are rounded that coarsely instead, and the first of equal ones wins.
    Where a sigmoid saturates, dozens tie at once, and moves at random would hardly ever pick just the first of them.
    """

    upwards: float | None  # with None, nothing moves
    tie: float = 0.0
    follows: bool = False  # whether it takes the program's own choices, where they are fair


@dataclass(frozen=True)
class Leeway:
    """How close a decision must be. Two values are close within `factor * max(spread, unit * size)`."""

    rounding: float  # the share by which a value may move before it is rounded
    unit: float
    factor: float
    relative: float  # the share of its size by which an element may differ from what another run gives
    ties_are_firm: bool  # whether the first of exactly equal values must win, where PyTorch says that it does
    sums: bool  # whether a float that several decisions reach may be anything in the range that they give it
    spreads: Mapping[Place, Tensor] = field(default_factory=dict)

    def leans(self) -> list[_Lean]:
        some = [_Lean(0.5, roundoff(torch.float32)), _Lean(0.5, self.unit), *[_Lean(0.5)] * 4]
        return [_Lean(None), _Lean(None, follows=True), _Lean(0.0), _Lean(1.0), *some * (_RUNS // 4)]

    def gap(self, place: Place, size: Tensor) -> Tensor:
        spread = self.spreads.get(place)
        usual = size.abs().nan_to_num_(0, 0).mul_(self.unit)
        if spread is not None and spread.shape[:-1] == size.shape[:-1]:  # a shape may depend on an earlier decision
            usual = usual.maximum(spread) if spread.shape[-1:] in ((1,), size.shape[-1:]) else usual
        return usual.mul_(self.factor).add_(UNDERFLOW)


class Decisions:
    """Those that the reference makes on these arguments. `right` has its results in fp64."""

    def __init__(self, task: Task, arguments: Sequence[Argument], right: Sequence[Tensor]) -> None:
        self._task, self._arguments, self._right = task, arguments, right

    @property
    def orders(self) -> bool:
        return bool(self._seen.indices)

    @property
    def orders_nan(self) -> bool:
        """Whether an index hides that the values behind it are undefined."""
        return self._seen.ordered_nan

    @property
    def any(self) -> bool:
        return bool(self._seen.met) or traits(self._task).rounds

    def is_exact(self, index: int) -> bool:
        """Whether it is an integer result that no limit suits, since it holds indices or follows from them."""
        if self._right[index].is_floating_point():
            return False
        return index in self._returned.values() or (self.orders and not traits(self._task).rounds)

    def held(self) -> AbstractContextManager[Any]:
        """In it, the indices that the reference returns stay as they are, so that its error is rounding alone."""
        indices = {place: self._right[at] for place, at in self._returned.items()}
        return _Holding(indices) if indices else nullcontext()

    def in_fp32(self, ties_are_firm: bool) -> Leeway:
        """For the algebra."""
        return Leeway(_FP32_REACH, _FP32_REACH, 2, ALGEBRA_LIMIT, ties_are_firm, sums=True)

    def in_own_dtype(self, ties_are_firm: bool) -> Leeway:
        """For kernels: values are close if the rounding check would let one of them be taken for the other."""
        unit = roundoff(self._task.dtype)
        factor = rounding_factors(unit)[1]
        return Leeway(max(2 * unit, NUDGE), unit, factor, factor * unit, ties_are_firm, False, self._spreads)

    def unflipped(
        self, got: Sequence[Tensor], limits: Sequence[Tensor], leeway: Leeway, run_program: Callable[[], object]
    ) -> list[Tensor]:
        """`got`, but with the right value in each element that is beyond its limit only because decisions were close.

        Indices that `got` holds are tried as they are. One run also tries the choices that the program's meaning makes
        on its way. All other close decisions fall at random.
        """
        off = [deviation(x, want) > limit for x, want, limit in zip(got, self._right, limits, strict=True)]
        left = {at: mask.clone() for at, mask in enumerate(off) if mask.any()}
        summed = (at for at in left if leeway.sums or not self._right[at].is_floating_point())
        ranges = {at: _Range.of(self._right[at]) for at in summed if at not in self._returned.values()}
        claims = {place: got[at] for place, at in self._returned.items()}
        generator = torch.Generator(self._right[0].device).manual_seed(0)
        for lean in leeway.leans() if left and self.any else ():
            with _Overhearing() as heard:
                if lean.follows and self._seen.indices.keys() - claims.keys():
                    run_program()
            with _Leaning(leeway, claims, heard.choices, lean, generator) as leaning:
                outcomes = exact_results(self._task, self._arguments)
            for at, mask in left.items():
                outcome, limit = outcomes[at], limits[at]
                if outcome.is_floating_point():
                    limit = limit.maximum(leeway.relative * outcome.abs().nan_to_num_(0, 0))
                mask &= deviation(got[at], outcome) > limit
                if at in ranges:
                    mask &= ~ranges[at].add(outcome.double()).holds(got[at])
            if not leaning.used_chance or not any(mask.any() for mask in left.values()):
                break
        return [self._right[at].where(off[at] & ~left[at], x) if at in left else x for at, x in enumerate(got)]

    @cached_property
    def _seen(self) -> "_Noting":
        with _Noting() as seen:
            exact_results(self._task, self._arguments)
        return seen

    @cached_property
    def _returned(self) -> dict[Place, int]:
        """For each ordering whose indices are a result, which result that is."""
        return {
            place: at
            for at, result in enumerate(self._right)
            if result.dtype in (torch.int32, torch.int64)
            for place, indices in self._seen.indices.items()
            if torch.equal(indices.flatten(), result.flatten().long())
        }

    @cached_property
    def _spreads(self) -> dict[Place, Tensor]:
        """The deciding values' rms error in the task's dtypes, as each input moves a little, whole and in parts."""
        generator, reach = torch.Generator(self._right[0].device).manual_seed(1), 2 * roundoff(self._task.dtype)

        def shaken(x: Argument) -> Argument:
            if not isinstance(x, Tensor) or not x.is_floating_point():
                return x.clone() if isinstance(x, Tensor) else x  # the reference may write to it
            wide = x.detach().double()
            whole, parts = (wide.new_empty(size).uniform_(-reach, reach, generator=generator) for size in ((), x.shape))
            moved = (wide * (1 + whole + parts)).to(x.dtype)
            return moved.where(moved.isfinite(), x.detach())

        def values(run: Callable[..., object], *arguments: object) -> dict[Place, Tensor]:
            with _Measuring() as measured:
                run(*arguments)
            return measured.values

        still = values(exact_results, self._task, self._arguments) if self._seen.met else {}
        squares = {place: torch.zeros_like(x) for place, x in still.items()}
        for _ in range(PERTURBED_RUNS if still else 0):
            for place, moved in values(self._task.reference, *map(shaken, dequantized(self._arguments))).items():
                if place in still and moved.shape == still[place].shape:
                    squares[place] += (moved.detach() - still[place]).nan_to_num_(0, 0, 0).square_() / PERTURBED_RUNS
        # A row takes its contenders' largest. Among probabilities the leaders move most, and a mean would hide that.
        return {at: (x.amax(1, keepdim=True) if at[0] == "order" else x).sqrt() for at, x in squares.items()}


@dataclass
class _Range:
    """The least and most of each element. It is `mixed` if it takes other values too: several decisions reach it."""

    least: Tensor
    most: Tensor
    mixed: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "_Range":
        return cls(values.double(), values.double(), torch.zeros_like(values, dtype=torch.bool))

    def add(self, values: Tensor) -> "_Range":
        self.mixed |= (self.least < self.most) & (values != self.least) & (values != self.most)
        self.least, self.most = self.least.fmin(values), self.most.fmax(values)
        return self

    def holds(self, got: Tensor) -> Tensor:
        reach = _SUM_REACH * (self.most - self.least)
        return self.mixed & (got >= self.least - reach) & (got <= self.most + reach)


class _Ordering:
    """A call of argmax, max, top-k, sort or their like, as the choice of `count` entries from each of some rows."""

    def __init__(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        parameters, name = func._schema.arguments, func.overloadpacket.__name__
        options = {one.name: one.default_value for one in parameters} | kwargs
        options |= {one.name: value for one, value in zip(parameters, args, strict=False)}
        self._result, self.indices = result, result if isinstance(result, Tensor) else result[1]
        x = args[0].flatten() if options["dim"] is None else args[0]
        self._dim: int = options["dim"] or 0
        self._outer = x.movedim(self._dim, -1).shape[:-1]
        self.rows = x.movedim(self._dim, -1).reshape(-1, x.shape[self._dim])
        self.count, self._single = self.indices.numel() // len(self.rows), name not in ("topk", "sort")
        self.descending = bool(options.get("largest", options.get("descending", name.endswith("max"))))
        self.first_wins = bool(self._single or options.get("stable"))

    def ranked(self, keys: Tensor) -> Tensor:
        """The choice among these values in place of the rows' own, with the first of equal ones first."""
        if self._single:
            return keys.argmax(1, keepdim=True) if self.descending else keys.argmin(1, keepdim=True)
        values, choice = keys.topk(min(self.count + 1, keys.shape[1]), largest=self.descending)
        tied = ~(values.diff().abs() > 0).all(1)  # sorting a vocabulary is slow, so only these rows are sorted
        choice[tied] = keys[tied].argsort(stable=True, descending=self.descending)[:, : choice.shape[1]]
        return choice[:, : self.count]

    def as_choice(self, indices: Tensor) -> Tensor:
        spread_out = torch.Size([*self._outer, self.count])
        shape = torch.empty(spread_out, device="meta").movedim(-1, self._dim).shape
        return indices.long().reshape(shape).movedim(self._dim, -1).reshape(-1, self.count)

    def result_for(self, choice: Tensor) -> Any:
        values, indices = (
            x.reshape(*self._outer, self.count).movedim(-1, self._dim).reshape(self.indices.shape).contiguous()
            for x in (self.rows.gather(1, choice), choice)
        )
        return indices if isinstance(self._result, Tensor) else (values, indices)


class _Deciding(TorchDispatchMode):
    """One run of the reference. A subclass has a say in its decisions."""

    def __init__(self) -> None:
        super().__init__()
        self.met: Counter[str] = Counter()

    def order(self, place: Place, ordering: _Ordering) -> Tensor | None:
        """A choice in place of PyTorch's."""
        return None

    def compare(self, place: Place, x: Tensor, y: Tensor | float, result: Tensor) -> Tensor:
        return result

    def before_rounding(self, x: Tensor) -> Tensor:
        return x

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        x, kwargs, name = args[0] if args else None, kwargs or {}, func.overloadpacket.__name__
        if not isinstance(x, Tensor) or not x.is_floating_point() or not x.numel() or "out" in kwargs:
            return func(*args, **kwargs)
        narrows = name == "_to_copy" and kwargs.get("dtype", x.dtype) != x.dtype
        rounds = narrows or name.lstrip("_").startswith(TO_WHOLE_NUMBERS) or kwargs.get("rounding_mode")
        if rounds and x.dtype == torch.float64 and (moved := self.before_rounding(x)) is not x:
            args = (x.copy_(moved) if name.endswith("_") else moved, *args[1:])
        result = func(*args, **kwargs)
        if func.__name__.removesuffix(".default") in _ORDERINGS and x.ndim:
            ordering = _Ordering(func, args, kwargs, result)
            choice = self.order(self._place("order"), ordering) if ordering.count else None
            return result if choice is None else ordering.result_for(choice)
        return self.compare(self._place("compare"), x, args[1], result) if name in _COMPARISONS else result

    def _place(self, kind: str) -> Place:
        self.met[kind] += 1
        return kind, self.met[kind]


class _Noting(_Deciding):
    def __init__(self) -> None:
        super().__init__()
        self.indices: dict[Place, Tensor] = {}
        self.ordered_nan = False

    def order(self, place: Place, ordering: _Ordering) -> None:
        self.indices[place] = ordering.indices.clone()
        self.ordered_nan |= bool(ordering.rows.isnan().any())


class _Overhearing(_Deciding):
    """For a program's meaning, whose top-k is the start of a sort."""

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[tuple[torch.Size, Tensor]] = []  # the shape of some rows, and the choice from them

    def order(self, place: Place, ordering: _Ordering) -> None:
        self.choices.append((ordering.rows.shape, ordering.as_choice(ordering.indices)[:, :MAX_TOP].clone()))


class _Measuring(_Deciding):
    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Place, Tensor] = {}

    def order(self, place: Place, ordering: _Ordering) -> None:
        count = min(ordering.count + _RUNNERS_UP, ordering.rows.shape[1])
        self.values[place] = ordering.rows.topk(count, largest=ordering.descending).values

    def compare(self, place: Place, x: Tensor, y: Tensor | float, result: Tensor) -> Tensor:
        self.values[place] = x - y
        return result


class _Holding(_Deciding):
    def __init__(self, indices: Mapping[Place, Tensor]) -> None:
        super().__init__()
        self._indices = indices

    def order(self, place: Place, ordering: _Ordering) -> Tensor | None:
        known = self._indices.get(place)
        return ordering.as_choice(known) if known is not None and known.numel() == ordering.indices.numel() else None


class _Leaning(_Deciding):
    """An ordering takes its claim, or else a choice that was `heard`, in each row where that is fair."""

    def __init__(
        self,
        leeway: Leeway,
        claims: Mapping[Place, Tensor],
        heard: Sequence[tuple[torch.Size, Tensor]],
        lean: _Lean,
        generator: torch.Generator,
    ) -> None:
        super().__init__()
        self._leeway, self._claims, self._heard, self._lean = leeway, claims, heard, lean
        self._chance: dict[str, Any] = {"generator": generator, "device": generator.device}
        self.used_chance = False

    def order(self, place: Place, ordering: _Ordering) -> Tensor:
        rows, count, firm = ordering.rows, ordering.count, self._leeway.ties_are_firm and ordering.first_wins
        if place in self._claims:
            choice = own = ordering.ranked(rows)
            offers = [ordering.as_choice(self._claims[place])]
        else:
            choice = own = ordering.ranked(self._coarse(rows) if self._lean.tie else self._moved(place, rows, firm))
            offers = [x[:, :count] for shape, x in self._heard if shape == rows.shape and x.shape[1] >= count]
        for offer in offers:
            inside, best = offer.clamp(0, rows.shape[1] - 1), rows.gather(1, own)
            distance = deviation(rows.gather(1, inside), best)
            fair = (offer == inside) & (distance <= self._leeway.gap(place, best))
            fair &= (distance > 0) | (offer == own) | (not firm)
            distinct = (offer.sort().values.diff() != 0).all(1, keepdim=True)
            choice = offer.where(fair.all(1, keepdim=True) & distinct, choice)
        return choice

    def compare(self, place: Place, x: Tensor, y: Tensor | float, result: Tensor) -> Tensor:
        if place not in self._leeway.spreads:  # in the algebra, `>` and `>=` must stay apart
            return result
        close = (x - y).abs_() + UNDERFLOW < self._leeway.gap(place, x.expand(result.shape))  # 0 and 0 are not
        return result ^ (close & (self._signs(result) > 0))

    def before_rounding(self, x: Tensor) -> Tensor:
        # Whole numbers in bulk were rounded or clamped already, and are no longer in doubt.
        whole = (x == x.round()) & (x != 0)
        signs = self._signs(x) * ~whole if whole.sum() > (x != 0).sum() / 4 else self._signs(x)
        return x * (1 + self._leeway.rounding * signs.double())

    def _moved(self, place: Place, x: Tensor, equal_ones_alike: bool) -> Tensor:
        return self._leeway.gap(place, x).mul_(self._signs(x, equal_ones_alike)).div_(2).add_(x)

    def _coarse(self, x: Tensor) -> Tensor:
        """With the bits below the tie cut off. A random scale first moves the places where the cuts fall."""
        self.used_chance = True
        scaled = x.double() * (1 + 2 * self._lean.tie * float(torch.rand((), **self._chance)))
        cut = scaled.view(torch.int64).bitwise_and_(-int(self._lean.tie * 2**53)).view(torch.float64)
        return cut.masked_fill_(x.abs() < UNDERFLOW, 0)

    def _signs(self, x: Tensor, equal_ones_alike: bool = False) -> Tensor:
        self.used_chance = True
        if self._lean.upwards is None:
            return torch.zeros_like(x, dtype=torch.int8)
        if equal_ones_alike:  # the top bit of a random multiple of the value's bits
            odd = 2 * int(torch.randint(-(2**62), 2**62, (), **self._chance)) + 1
            return ((x.double() + 0.0).view(torch.int64) * odd).sign_().to(torch.int8)
        return (torch.rand(x.shape, **self._chance) < self._lean.upwards).to(x.device, torch.int8) * 2 - 1
