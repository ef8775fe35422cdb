"""Compares a program with the region that it stands for, at the real widths and few rows.

Its algebra is compared in fp64, on ordinary, tiny and large values. Its kernels then run once, and may round no worse
than PyTorch's do. The rule for both is the evaluator's, in `primitives/comparison.py`.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import sympy
import torch
import triton
from torch import Tensor

from coda_agent.compiler import Plan, Target, lower
from coda_agent.compiler.emit.portable.mainloops import fp32_precision
from coda_agent.compiler.lowering import candidate_plans
from coda_agent.errors import CompilerError, GuardError, InputError, ProgramError
from coda_agent.graph.regions.kinds import name_of
from coda_agent.graph.regions.region import Region, Sizes
from coda_agent.graph.regions.remembering import remembered
from coda_agent.primitives import Program, Syntax, comparison, ir, meaning, parse, verify
from coda_agent.primitives.defined import require_defined
from coda_agent.primitives.forms import branches
from coda_agent.primitives.sizes import named

_FEW = {"cpu": (37, 22), "cuda": (293, 22)}  # rows; on a GPU, several tiles and an edge
_SEQUENCES = (3, 2, 5, 7)
_TINY, _LARGE = 2.0**-10, 32.0
_LARGEST_TERM = _LARGE**8  # anything larger is a mask or an exponential, and no product of large values
_MEAN = 32.0  # of the rows that a LayerNorm gets, in a second run of the kernels
_MOST_ROWS = 1 << 17
_MOST_MARKS = 8
# After these, a rounding may move an element by any amount.
_JUMPS = {"eq", "ne", "lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "trunc", "threshold_backward"}


class _Trial(NamedTuple):
    """The activations are drawn at a `scale`. A trial with no scale is the ordinary one, which runs the kernels."""

    sizes: Sizes
    scale: float | None = None


def check(region: Region, source: str, device: torch.device | str, sizes: Sizes | None = None) -> str | None:
    """Why the program is not to be trusted, or None. `sizes` are those at which it is about to run."""
    device, sizes = torch.device(device), dict(sizes or region.sizes)
    key = region.key, source, Target.of(device), triton.__version__, fp32_precision()

    def trials() -> list[_Trial] | str:
        try:
            return list(_trials(region, parse(source), sizes, device))
        except ProgramError as error:
            return str(error)

    found = remembered("checks", (key, sizes), trials)
    if isinstance(found, str):
        return found

    def tried(trial: _Trial, seed: int, on: torch.device) -> Any:
        work = functools.partial(_described_fault, region, source, trial, seed, on, sizes)
        return remembered("checks", (key, trial, seed), work)

    for seed, trial in enumerate(itertools.starmap(_Trial, found)):
        try:
            fault = tried(trial, seed, device)
        except torch.OutOfMemoryError:
            fault = None
        if fault is None:  # a model left the GPU no room for weights in fp64, so only the algebra is compared
            fault = tried(_Trial(trial.sizes, trial.scale or 1.0), seed, torch.device("cpu"))
        if fault:
            return str(fault)
    return None


def _trials(region: Region, syntax: Syntax, sizes: Sizes, device: torch.device) -> Iterator[_Trial]:
    """Few rows that the program accepts. If it treats some rows or counts of them apart, those too."""
    described = [
        ir.Described(x.dtype, value.shape_at({name: named(name, size) for name, size in sizes.items()}))
        if isinstance(x, Tensor)
        else x
        for x, value in zip(region.examples(sizes), region.arguments, strict=True)
    ]
    program = verify(syntax, described)
    if program.mutated:
        raise ProgramError("it writes to an argument, and the region does not")

    def accepted(wanted: Sizes) -> Sizes | None:
        """The nearest sizes that break none of its assertions."""
        choices = [_near(wanted[name], sizes[name]) for name in region.variables]
        for values in sorted(itertools.product(*choices), key=math.prod)[:64]:
            try:
                verify(syntax, region.examples(found := dict(zip(region.variables, values, strict=True))))
            except GuardError:
                continue
            return found
        return None

    def few(rows: int, first: int) -> Sizes:
        counts = dict(zip(region.variables[:-1], itertools.cycle(_SEQUENCES[first:]), strict=False))
        return counts | dict.fromkeys(region.variables[-1:], max(rows // math.prod(counts.values()) | 1, 11))

    ordinary, other = (accepted(few(rows, at)) or sizes for at, rows in enumerate(_FEW.get(device.type, _FEW["cpu"])))
    yield from (_Trial(ordinary), _Trial(other, _TINY), _Trial(other, _LARGE))
    if marks := _marks(program):
        if max(marks) > _MOST_ROWS // 2:
            raise ProgramError(f"it depends on a count of {max(marks):,} rows, which is too many to check")
        counts = [*sorted(marks)[-_MOST_MARKS:], 2 * max(marks) + 1]
        further = [accepted({**other, name: count}) for name in region.variables for count in counts]
        yield from (_Trial(each, 1.0) for each in (*further, sizes) if each)


def _near(wanted: int, real: int) -> list[int]:
    """The size itself, and its next multiples of all that an assertion may ask for."""
    steps = [step for step in sympy.divisors(real) if step <= 8 * wanted or step == real]
    return sorted({-(-wanted // step) * step for step in steps} - {1})


def _marks(program: Program) -> set[int]:
    """The numbers that it sets against a count of rows or a row's index, in any way but a sum or a product."""
    vectors = [view.buffer.computed for view in program.outputs if view.buffer.computed]
    vectors += [view.buffer.computed for block in program.blocks for view in block.reads if view.buffer.computed]
    nodes = ir.walk([*vectors, *(node for block in program.blocks for node in block.results)])
    formulas = {formula for formula, _ in program.branches} | {node.formula for node in nodes if node.formula}
    counting = [formula for formula in formulas if formula.free_symbols and branches(formula)]
    numbers = {abs(float(atom)) for formula in counting for atom in formula.atoms(sympy.Number) if atom.is_finite}
    return {math.ceil(max(number, 1 / number)) for number in numbers if number} - {1} or ({2} if counting else set())


def _described_fault(region: Region, source: str, trial: _Trial, seed: int, device: torch.device, real: Sizes) -> str:
    try:
        fault = _fault(region, parse(source), trial, seed, device, real)
    except (ProgramError, InputError, CompilerError, IndexError) as error:
        fault = str(error)
    at = ", ".join(f"{name}={size}" for name, size in trial.sizes.items())
    values = {_TINY: " on tiny values", _LARGE: " on large values"}.get(trial.scale or 1.0, "")
    return fault and f"{f'at {at}' if at else 'as drawn'}{values}, {fault}"


def _fault(region: Region, syntax: Syntax, trial: _Trial, seed: int, device: torch.device, real: Sizes) -> str:
    arguments = region.draw(trial.sizes, device, seed)
    program = verify(syntax, arguments)
    require_defined(program)
    returned = [(view.dtype, tuple(view.shape)) for view in program.outputs]
    if returned != (wanted := [(value.dtype, value.shape_at(trial.sizes)) for value in region.outputs]):
        return f"it returns {_listed(returned)}, and the region returns {_listed(wanted)}"
    wide = [x.double() if _is_float(x) else x for x in arguments]
    if trial.scale is not None:  # a function that saturates would leave the ties of 16-bit numbers for a ranking
        generator = torch.Generator(device).manual_seed(seed)
        wide = [
            comparison.shaken(x, comparison.NUDGE, generator).mul_(trial.scale) if _is_float(x) and not is_weight else x
            for x, is_weight in zip(wide, region.weights, strict=True)
        ]
    exact = region(*wide, wide=True)
    for value, got, want in zip(region.outputs, meaning(program, wide), exact, strict=True):
        if trial.scale is None and not want.isfinite().any():
            return f"`{value.name}` cannot be compared, since the region itself gives no finite number"
        leeway: Tensor | float = 0.0
        if trial.scale is not None and want.is_floating_point():  # at the edge of fp64's range, two right forms differ
            got, want = (x.where(want.isfinite(), 0) for x in (got, want))
            if trial.scale == _LARGE:  # and where the region's own `1 - tanh(x)` cancels beside a huge factor
                leeway = comparison.FP64_NOISE * want.abs().max().clamp(max=_LARGEST_TERM)
        if report := comparison.check_algebra(got, want, leeway).report:
            return f"`{value.name}` is wrong: {report}"
    del wide
    if trial.scale is not None:
        return ""
    expected, target = _expected(region, arguments, exact, device), Target.of(device)
    run = lower(program, arguments, target, plans=_plans(region, syntax, real, target)).run
    if fault := _lost_digits(region, run(arguments), expected, each=not has_jumps(region)):
        return fault
    if not any(region.centred) or (unit := _unit(region)) <= comparison.roundoff(torch.float32):
        return ""
    del exact, expected
    moved = [x + _MEAN if centred and _is_float(x) else x for x, centred in zip(arguments, region.centred, strict=True)]
    exact = region(*(x.double() if _is_float(x) else x for x in moved), wide=True)
    # Nothing is shaken here, since one rounding of such a row is the very error that is looked for.
    pairs = zip(region(*moved), exact, strict=True)
    expected = [comparison.Expected(want.double(), comparison.deviation(got, want), unit) for got, want in pairs]
    fault = _lost_digits(region, run(moved), expected, each=False)
    return fault and f"on rows with a large mean, {fault}"


def has_jumps(region: Region) -> bool:
    return any(name_of(node) in _JUMPS for node in region.graph.nodes)


def _lost_digits(region: Region, outputs: Sequence[Any], expected: Sequence[comparison.Expected], each: bool) -> str:
    for value, got, right in zip(region.outputs, outputs, expected, strict=True):
        if value.dtype.is_floating_point and (report := comparison.check_rounding(got, right, each).report):
            return f"`{value.name}` has more error than rounding explains: {report}"
    return ""


def _unit(region: Region) -> float:
    """The roundoff of its narrowest float."""
    dtypes = [value.dtype for value in (*region.arguments, *region.outputs) if value.shape is not None]
    dtypes += [node.kwargs["dtype"] for node in region.graph.nodes if node.kwargs.get("dtype")]
    return max(map(comparison.roundoff, dtypes))


def _plans(region: Region, syntax: Syntax, sizes: Sizes, target: Target) -> dict[int, Plan]:
    """Those that the real sizes will try first, so that their kernels are the ones that are checked, and compiled."""
    examples = region.examples(sizes)
    firsts = (plans[0] for plans in candidate_plans(verify(syntax, examples), examples, target))
    return {at: plan for at, plan in enumerate(firsts) if plan.split_k == 1 and not plan.swapped}


def _expected(
    region: Region, arguments: Sequence[Any], exact: Sequence[Tensor], device: torch.device
) -> list[comparison.Expected]:
    """PyTorch's own error, as the activations move by a rounding or two."""
    unit = _unit(region)
    if device.type == "cuda" and fp32_precision() != "ieee":  # TF32 has the digits of fp16
        unit = max(unit, comparison.roundoff(torch.float16))
    generator = torch.Generator(device).manual_seed(0)
    squares = [torch.zeros_like(x, dtype=torch.float64) for x in exact]
    for _ in range(comparison.PERTURBED_RUNS):
        moved = [
            comparison.shaken(x, 2 * unit, generator).to(x.dtype) if _is_float(x) and not is_weight else x
            for x, is_weight in zip(arguments, region.weights, strict=True)
        ]
        for total, got, want in zip(squares, region(*moved), exact, strict=True):
            total += comparison.deviation(got, want).square_()
    spreads = (total.div_(comparison.PERTURBED_RUNS).sqrt_() for total in squares)
    return [comparison.Expected(want.double(), spread, unit) for want, spread in zip(exact, spreads, strict=True)]


def _is_float(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def _listed(outputs: Sequence[tuple[torch.dtype, Sequence[int]]]) -> str:
    return ", ".join(f"{ir.DTYPE_NAMES[dtype]}{list(shape)}" for dtype, shape in outputs) or "nothing"
