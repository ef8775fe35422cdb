"""Inputs that random draws never give: zeros, extremes, equal tensors, special scalars, and a branch's constants."""

import ast
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from coda_agent.errors import InputError
from coda_agent.evaluator.branches import LARGEST_LOGIT, ReferenceWatcher
from coda_agent.evaluator.cases import CPU, Case, copies
from coda_agent.primitives.comparison import FP64_NOISE, deviation
from coda_agent.primitives.mismatch import as_matrix
from coda_agent.tasks import ScalarInput, Sizes, draw
from coda_agent.tasks.arguments import Edit
from coda_agent.tasks.inputs import Argument, Below, Gaussian
from coda_agent.tasks.precision import exact_results
from coda_agent.tasks.shapes import accepts
from coda_agent.tasks.sizes import SizeError

_SCALES = (-30, -20, 10, 16)  # powers of two
_FP16_SCALES = ((7, 0), (13, 0), (14, 0), (12, 4), (8, 8))  # of the activations, and of gains and biases
_FURTHER_SCALES = (0, 7, -12, 26, -45, 44, -62, 62, -100, 100)
_SPECIAL_SCALARS = (0.0, 1.0, -1.0, 2.0, 0.5)
_SCALAR_GROUPS = 3
_PLANTED_CASES = 6
_WIDE_ELEMENTS = 1 << 19
_LARGE_ELEMENTS = 1 << 21
_FEW = 16
_PERIOD = 5

Values = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Probe(Case):
    """Normal inputs after an edit, which `about` describes. `kind` says what is checked besides the algebra.

    "range": that nothing overflows in fp32. "alike": that what cancels in PyTorch cancels after the program's stores.
    "scalar": nothing, and a value at which the reference gives inf or NaN is taken to be outside its domain.
    """

    about: str = ""
    edit: Edit = field(default=lambda values: {})
    kind: Literal["range", "alike", "scalar"] = "range"
    power: int = 0  # of two, by which the edit scales some inputs

    @property
    def activations(self) -> str:
        return self.about

    @property
    def extreme(self) -> bool:
        return True

    @property
    def ties_are_firm(self) -> bool:
        return abs(self.power) < 20

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        return draw(self.task, self.sizes, self.seed, device=self.device, edit=self.edit)

    @cached_property
    def watched(self) -> ReferenceWatcher:
        return ReferenceWatcher(self.task.code)

    @cached_property
    def exact(self) -> tuple[Tensor, ...]:
        arguments = self.arguments
        with self.watched:
            return exact_results(self.task, arguments)

    @cached_property
    def usable(self) -> bool:
        """Whether the reference takes these inputs."""
        try:
            overflows = self.overflows_fp64
            undefined = self.kind == "scalar" and (overflows or self.decisions.orders_nan)
        except (InputError, SizeError):
            return False
        return not (undefined or self.watched.out_of_range)

    @cached_property
    def plain(self) -> tuple[Tensor, ...]:
        """PyTorch's results in the task's own dtypes."""
        return self.run_reference(copies(self.arguments))

    @cached_property
    def spread_together(self) -> list[Tensor]:
        """As `spread`, but each element's factor follows from its value, so that equal ones move alike."""
        return self._spread(lambda x, reach, run: x * (1 + reach * (x.double() * 1e9 * (run + 1)).sin()))

    def excused(self, index: int, got: Tensor) -> Tensor:
        """Where the reference has no finite result, or PyTorch has no digit of it right in the task's dtypes."""
        want = self.exact[index].double()
        own, error = deviation(self.plain[index], want), deviation(got, want)
        # A tiny result that PyTorch gets right, such as an eps, is no noise. A zero may be larger terms cancelling.
        noise = FP64_NOISE * (self.watched.largest_product + (want == 0).double())
        # `exp` turns a large logit's last bit into a relative error, of terms that may be as large as the logit.
        noise += 2.0**-50 * min(self.watched.largest_product, LARGEST_LOGIT) ** 2
        return ~want.isfinite() | (own > want.abs() / 4) | (error <= own / 256 + noise)

    def run_reference(self, arguments: Sequence[Argument]) -> tuple[Tensor, ...]:
        if self.task.backward:  # tracing it again for each value of a scalar would take far longer
            return self.task.backward.differentiate(arguments)[0]
        return super().run_reference(arguments)


class Probes:
    """The probes that start from one small case."""

    def __init__(self, base: Case) -> None:
        self._base, self._task = base, base.task
        self.large = self._elements(base.sizes) > _LARGE_ELEMENTS  # as `fixed` sizes can make it
        tensors, floats = base.task.tensors, [x for x in base.task.tensors if x.dtype.is_floating_point]
        self._activations = [x.name for x in floats if x.values == "normal"]
        self._weights = [x.name for x in floats if x.values == "weight" and len(x.shape) > 1]
        self._others = [x.name for x in floats if x.values != "normal"]
        self._positive = [x.name for x in floats if x.values == "positive"]
        self._activations = self._activations or [x.name for x in floats if isinstance(x.values, Gaussian)][:1]
        self._integers = [x for x in tensors if x.dtype in (torch.int32, torch.int64)]
        declared = [entry for entry in self._task.declared if isinstance(entry, ScalarInput)]
        self._scalars = {entry.name: entry.value for entry in declared if isinstance(entry.value, float)}
        self._unread: dict[str, list[Probe]] = {}
        # Where there are many scalars, several move at once.
        self._groups = [
            list(self._scalars)[at::_SCALAR_GROUPS] for at in range(min(len(self._scalars), _SCALAR_GROUPS))
        ]

    @cached_property
    def usual(self) -> list[Probe]:
        """Those that every program meets."""
        scaled = [self._scaled(self._activations, power) for power in _SCALES]
        scaled += [self._scaled([name], _SCALES[0]) for name in self._others if name not in self._weights][:3]
        scaled += [self._near_overflow(*powers) for powers in _FP16_SCALES if self._task.dtype == torch.float16]
        return [*self._zeros(), *scaled, *self._flags(), *self._special_scalars(), *self._alike(), *self.tied()]

    def unread(self, operands: set[str]) -> Iterator[Probe]:
        """NaN in an input that a scalar switches off, as `beta=0` does in `addmm`.

        A product's operands are left out, since PyTorch does not say whether it reads them when `alpha` is 0.
        """
        for name in (name for name in self._activations if name not in operands):
            if name not in self._unread:
                self._unread[name] = list(self._switched_off(name))
            yield from self._unread[name]

    def at_constants(self, thresholds: set[float], constants: set[float]) -> Iterator[Probe]:
        """Products, inputs and scalars that are equal to these numbers and to the reference's, and near them."""
        others = (constants | _numbers(self._task.code.tree)) - thresholds
        numbers = [n for n in (*sorted(thresholds), *sorted(others)) if n and abs(n) < 2**126]
        near = [n * factor for n in numbers for factor in (1, -1, 1 + 2**-12, 1 - 2**-12, 1.5, -1.5)]
        shapes = [x.shape_at(self._task.bind(self._base.sizes)) for x in self._task.tensors]
        rows = max(6, min((math.prod(shape[:-1]) for shape in shapes if len(shape) > 1), default=0) // 6 * 6)
        for start in range(0, min(len(near), rows * _PLANTED_CASES), rows):
            planted = near[start : start + rows]
            listed = ", ".join(f"{n:.7g}" for n in planted[::6])
            for alone in (True, False)[: len(self._activations)]:
                about = f"rows whose first entry, and first product, is at or near ±({listed})"
                yield self._probe(
                    about + ", and other activations of zero" * alone * (len(self._activations) > 1),
                    partial(self._plant, planted, alone),
                )

    def further(self, thresholds: set[float]) -> Iterator[Probe]:
        """For as long as some branch has gone only one way."""
        yield from self._scalars_at(n * factor for n in sorted(thresholds)[:4] for factor in (1, 2, 0.5))
        yield from self._further

    def offset(self, sizes: Sizes | None = None, device: torch.device = CPU) -> Iterator[Probe]:
        """For a task whose results are all means or totals, in which the roundings of a faulty accumulator average out.

        Long sums that come to about -1000 make those roundings large enough to bias a logsumexp or a square.
        """
        base, task = self._base, self._task
        if task.dtype == torch.bfloat16 and torch.float32 in base.dtypes and max(map(torch.numel, base.exact)) < _FEW:
            probe = self._probe("products near -1000", partial(self._shift, -1000), sizes or self._deeper(5))
            yield from (x for x in [replace(probe, device=device)] if x.usable and not x.overflows)

    def tied(self, sizes: Sizes | None = None, device: torch.device = CPU) -> Iterator[Probe]:
        """For a reference that orders values. Each product has one term, so that no order of summing parts a tie."""

        def edit(values: Values) -> Values:
            for name in self._weights:
                values[name][..., 1:] = 0
                values[name] = _repeating(values[name], -2) * math.sqrt(values[name].shape[-1])
            for name in self._others:
                if name not in self._weights:
                    values[name].fill_(name in self._positive)
            for name in self._activations:
                values[name] = _repeating(values[name], -1)
                as_matrix(values[name])[-2:] = 0
            return values

        if self._base.decisions.orders:
            probe = self._probe(f"ties, since the weights' rows and the columns repeat every {_PERIOD}", edit, sizes)
            yield from (x for x in [replace(probe, device=device)] if x.usable and not x.overflows_fp64)

    def deep(self) -> Iterator[Case]:
        """For a task with only fp32 results, such as each row's loss. Only a long K loop's roundings show there."""
        base, sizes = self._base, self._deeper(50)
        losses = set(base.dtypes) == {torch.float32} and max(map(torch.numel, base.exact)) >= _FEW
        if self._task.dtype == torch.bfloat16 and losses and self._elements(sizes) <= _LARGE_ELEMENTS:
            yield from (replace(base, sizes=deep) for deep in [sizes] if accepts(self._task, deep))

    def _deeper(self, times: int) -> Sizes:
        depths = {name for x in self._task.tensors if x.name in self._weights for name in x.shape[-1].names}
        return {
            name: size * (times if name in depths - self._task.fixed else 1) for name, size in self._base.sizes.items()
        }

    @cached_property
    def _further(self) -> list[Probe]:
        probes = [self._scaled(self._activations, power) for power in _FURTHER_SCALES]
        probes += [self._probe(f"products near {to}", partial(self._shift, to)) for to in (1000, -1000)]
        others = itertools.product((3, 6, 20, -20, -60), (1, -1), self._others[-3:])
        probes += [
            self._scaled([name], power, sign) for power, sign, name in others if name not in self._positive or sign > 0
        ]
        # After a norm, a value can be as large as the root of the width, and only if it stands alone in its row.
        for name, timed in self._task.shapes[0].items():
            sizes = self._base.sizes | {name: timed}
            if name not in self._task.fixed and self._elements(sizes) <= _WIDE_ELEMENTS:
                about = "one row of each weight, and one column of activations, times 2^10"
                probes.append(self._probe(about, self._spike, sizes))
        return probes

    def _elements(self, sizes: Sizes) -> float:
        bound = self._task.bind(sizes)
        return float(sum(math.prod(size.fraction_at(bound) for size in x.shape) for x in self._task.tensors))

    def _probe(self, about: str, edit: Edit, sizes: Sizes | None = None, **more: Any) -> Probe:
        def edit_all(values: Values) -> Values:  # a scalar that is declared 0 may switch a whole term off
            return {name: 0.75 for name, value in self._scalars.items() if not value} | dict(edit(values))

        base = self._base
        return Probe(base.task, sizes or base.sizes, base.seed, device=base.device, about=about, edit=edit_all, **more)

    def _scaled(self, names: Sequence[str], power: int, sign: int = 1) -> Probe:
        def edit(values: Values) -> Values:  # an overflow becomes the dtype's largest value
            return {name: (values[name] * (sign * 2.0**power)).nan_to_num_() for name in names}

        what = "activations" if names is self._activations else f"`{names[0]}`"
        return self._probe(f"{what} times {2 * sign}^{power}", edit, power=power)

    def _near_overflow(self, power: int, of_gains: int) -> Probe:
        """Inputs that fp16 holds, as it does what PyTorch makes of them. A product that is stored unscaled may not."""
        powers = {name: of_gains for name in self._others if name not in self._weights}
        powers |= dict.fromkeys(self._activations, power)
        about = f"activations times 2^{power}" + f", and gains and biases times 2^{of_gains}" * bool(of_gains)
        return self._probe(about, lambda values: {x: (values[x] * 2.0**n).nan_to_num_() for x, n in powers.items()})

    def _zeros(self) -> Iterator[Probe]:
        yield self._probe("zeros in every third row of the activations and in row 1 of the weights", self._zero_rows)
        yield self._probe("activations of zero", lambda values: {n: values[n] * 0 for n in self._activations})

    def _zero_rows(self, values: Values, scalars: Sequence[str] = ()) -> Values:
        for name in self._activations:
            if values[name].ndim > 1:
                values[name].flatten(0, -2)[::3] = 0
        for name in self._weights:
            values[name][..., 1:2, :] = 0
        return dict.fromkeys(scalars, 0.0)

    def _flags(self) -> Iterator[Probe]:
        masks = [x.name for x in self._task.tensors if x.dtype == torch.bool]
        masks += [x.name for x in self._integers if x.values == "normal" or str(getattr(x.values, "limit", "")) == "2"]
        for value in (True, False) if masks else ():
            yield self._probe(f"masks that are all {value}", partial(_filled, dict.fromkeys(masks, value)))
        if masks:  # a mask that fills with too small a number hides nothing from these
            yield self._probe("products near -30000", partial(self._shift, -30000), kind="scalar")
        labels = {x.name: x.values.ignore for x in self._integers if isinstance(x.values, Below)}
        if ignored := {name: value for name, value in labels.items() if value is not None}:
            yield self._probe("every label ignored", partial(_filled, ignored))

    def not_finite(self) -> Iterator[Probe]:
        """Only for a reference that looks for such values. In others they spread, and there is nothing to compare."""
        called = (node.attr for node in ast.walk(self._task.code.tree) if isinstance(node, ast.Attribute))
        if any(re.match(r"nan.|is(nan|finite|(pos|neg)?inf)", name) for name in called):
            for name in self._activations:
                yield self._probe(f"NaN, inf and -inf in `{name}`", partial(_spoiled, name))

    def _special_scalars(self) -> Iterator[Probe]:
        tests = [node for node in ast.walk(self._task.code.tree) if _is_test(node)]
        compared = sorted({n for node in tests if _names(node) & self._scalars.keys() for n in _numbers(node)})
        yield from self._scalars_at([*_SPECIAL_SCALARS, *(n * by for n in compared[:4] for by in (1, -1, 2, 0.5))])
        for names in self._groups:
            for factor in (-1, 64):
                yield self._with_scalars({name: factor * (self._scalars[name] or 0.75) for name in names})
            yield self._probe("rows of zeros", partial(self._zero_rows, scalars=names), kind="scalar")
        if len(self._groups) > 1:
            yield from (self._with_scalars(dict.fromkeys(self._scalars, value)) for value in (0.0, 1.0))

    def _scalars_at(self, numbers: Iterable[float]) -> Iterator[Probe]:
        for number, names in itertools.product(dict.fromkeys(numbers), self._groups):
            yield self._with_scalars(dict.fromkeys(names, float(number)))

    def _with_scalars(self, scalars: dict[str, float], nan_in: str = "") -> Probe:
        about = f"`{nan_in}` full of NaN" if nan_in else "normal activations"
        nan = {nan_in: math.nan} if nan_in else {}
        return self._probe(about, lambda values: _filled(nan, values) | scalars, kind="scalar")

    def _switched_off(self, name: str) -> Iterator[Probe]:
        if self._scalars and not self._with_scalars({}, name).usable:
            for value, names in itertools.product((0.0, 1.0), self._groups):
                yield self._with_scalars(dict.fromkeys(names, value), name)

    def _alike(self) -> list[Probe]:
        """Inputs of one type are made equal, at sizes that give them one shape where the task allows it."""
        sizes, task = dict(self._base.sizes), self._task
        for first, second in itertools.combinations(task.tensors, 2):
            if (first.dtype, first.values, len(first.shape)) == (second.dtype, second.values, len(second.shape)):
                pairs = [(str(a), str(b)) for a, b in zip(first.shape, second.shape, strict=True) if a != b]
                if len(pairs) == 1 and sizes.keys() >= set(pairs[0]):
                    kept, moved = sorted(pairs[0], key=lambda name: name not in task.fixed)
                    if moved not in task.fixed and sizes[kept] % task.multiple_of.get(moved, 1) == 0:
                        sizes[moved] = sizes[kept]
        for shape, padded in ((sizes, False), (self._base.sizes, False), (self._base.sizes, True)):
            if (probes := list(self._equal(shape, padded))) and probes[0].usable:
                return probes
        return []

    def _equal(self, sizes: Sizes, padded: bool) -> Iterator[Probe]:
        """With `padded`, operands of different shapes share a corner, and have zeros beyond it."""
        kinds: dict[object, list[str]] = {}
        for x in self._task.tensors:
            shape = tuple(size.fraction_at(self._task.bind(sizes)) for size in x.shape)
            pads = padded and x.name in self._activations + self._weights
            kinds.setdefault((x.dtype, x.values, x.quantized, len(shape) if pads else shape), []).append(x.name)
        groups = [names for names in kinds.values() if len(names) > 1]

        def edit(products: float, values: Values) -> Values:
            values = values | (self._shift(products, values) if products else {})
            for names in groups:
                corner = tuple(slice(min(ends)) for ends in zip(*(values[name].shape for name in names), strict=True))
                shared = values[names[0]][corner].clone()
                for name in names:
                    values[name].zero_()[corner] = shared
            return values

        about = ", ".join(" = ".join(names) for names in groups) + ", padded with zeros" * padded
        for products, near in ((0, ""), (-100, ", and products near -100")) if groups else ():
            yield self._probe(about + near, partial(edit, products), sizes, kind="alike")

    def _shift(self, products: float, values: Values) -> Values:
        if not self._weights:
            return {name: values[name] + products for name in self._activations}
        # The activations' noise shrinks, or else it would be multiplied by the weights' mean.
        shifted = {name: values[name] / 4 + 1 for name in self._activations}
        return shifted | {name: values[name] + products / max(1, values[name].shape[-1]) for name in self._weights}

    def _spike(self, values: Values) -> Values:
        for name in self._weights:
            values[name][..., :1, :] *= 2**10
        for name in self._activations:
            torch.atleast_1d(values[name])[..., :1] *= 2**10
        return {}

    def _plant(self, numbers: Sequence[float], alone: bool, values: Values) -> Values:
        """Each row holds one number, in three parts that 16 bits can hold. A corner of ones in a weight adds them."""
        wanted = torch.tensor(numbers, dtype=torch.float64, device=values[self._activations[0]].device)
        for name in self._weights:
            values[name][..., :3, :3] = 1
        for index, name in enumerate(self._activations):
            if (index and alone) or values[name].ndim > 1:
                values[name].zero_()
            if values[name].ndim > 1 and not (index and alone):
                rows, largest = values[name].flatten(0, -2), torch.finfo(values[name].dtype).max
                rest = wanted[torch.arange(len(rows), device=wanted.device) % len(wanted)]
                for column in rows.unbind(1)[:3]:
                    rest = rest - column.copy_(rest.clamp(-largest, largest))
        for x in self._integers:
            limit = x.values.limit.at(self._task.bind(self._base.sizes)) if isinstance(x.values, Below) else None
            if x.values == "normal" or limit:
                whole = wanted[(wanted >= 0) & (wanted < limit) if limit else wanted.abs() < 2**31][
                    : values[x.name].numel()
                ]
                values[x.name].view(-1)[: len(whole)] = whole
        return {}


def _spoiled(name: str, values: Values) -> Values:
    rows = as_matrix(values[name])
    for row, value in zip(rows if len(rows) > 1 else rows.T, (math.nan, math.inf, -math.inf), strict=False):
        row[:1] = value
    return {}


def _repeating(x: Tensor, dim: int) -> Tensor:
    return x.index_select(dim, torch.arange(x.shape[dim], device=x.device) % _PERIOD) if x.ndim else x


def _filled(fills: Values, values: Values) -> Values:
    return {name: torch.full_like(values[name], fill) for name, fill in fills.items()}


def _is_test(node: ast.AST) -> bool:
    return isinstance(node, ast.Compare) or (isinstance(node, ast.Call) and ast.unparse(node.func) in ("min", "max"))


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _numbers(tree: ast.AST) -> set[float]:
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return {float(value) for value in constants if isinstance(value, int | float) and abs(value) < 2**126}
