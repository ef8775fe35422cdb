"""Applies the rule to a program on one case, and decides whose fault a mismatch is."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from coda_agent.compiler import Executable
from coda_agent.errors import GuardError, ProgramError
from coda_agent.evaluator.cancellation import FP32_BITS, FP64_BITS, Cancellation, find_cancellation
from coda_agent.evaluator.cases import Case, same_bits
from coda_agent.evaluator.guards import GuardedMemory
from coda_agent.evaluator.verdict import Failure, FailureKind
from coda_agent.primitives import Program, meaning
from coda_agent.primitives.comparison import (
    ALGEBRA_LIMIT,
    Reading,
    check_algebra,
    check_lowering,
    check_rounding,
    check_variation,
    deviation,
    exact_limits,
    lowering_applies,
    rounding_limits,
)
from coda_agent.primitives.defined import require_defined
from coda_agent.primitives.ir import DTYPE_NAMES, View
from coda_agent.primitives.meaning import Watch
from coda_agent.primitives.mismatch import rms
from coda_agent.quantized.tensor import dequantized
from coda_agent.tasks import widen
from coda_agent.tasks.traits import traits

Shares = dict[str, float]
"""For each check that applied, the largest error as a share of its limit."""
Check = Callable[[Sequence[Tensor]], dict[int, Reading]]

_REPORTED_OUTPUTS = 3
_NUDGES = 24
_NEARLY = 0.75
_BEYOND_PYTORCH = 16  # a kernel's maps are good to a few last bits, and an element's error reaches a few times its rms
_ON_PROBES = 4  # where no kernel runs, and the program's maps are PyTorch's own

_OTHER_DTYPE = "Use `store(x, dtype=...)` for a tile and `cast(v, dtype)` for a vector."
_ONLY_AT_EXTREMES = (
    "On normal activations all were right: look for an eps, a clamp, a cap, a mask's fill or another branch, "
    "or a scalar argument that is ignored or has a special value."
)
_CAST_COUNTS = "The reference's round trip through a narrower dtype is part of its algebra: write it as a `cast`."
_ORDER_COUNTS = (
    "An index may differ from the reference's only where the values at the two are within rounding of each other. "
    "Of equal values argmax and argmin take the first, and top-k's indices are distinct and in order."
)
_STORES_LOSE = (
    "A store or a cast rounds too much or overflows. Keep statistics in fp32, and scale a value before storing it. "
    "Where a stored tile later meets its own statistic, as in a softmax, take the statistic of `cast(x, dtype)`."
)
ARITHMETIC_LOSES = (
    "The program's fp32 arithmetic overflows, underflows or magnifies its rounding. Use a stable form, such as "
    "`row_logsumexp`, `row_expectation`, `tanh` or `softplus`, or subtract `row_max` before an `exp`."
)


class Rejected(Exception):
    def __init__(self, kind: FailureKind, message: str, ours: bool = False, line: int | None = None) -> None:
        super().__init__(message)
        self.failure = Failure(kind=kind, message=message, ours=ours, line=line)


def reject(kind: FailureKind, case: Case, reports: Mapping[int, str], ending: str, line: int | None = None) -> NoReturn:
    """`reports` says what is wrong with some of the results, by index."""
    raise Rejected(
        kind,
        _report(case, [f"{_name(case, at)}: {text}" for at, text in reports.items()], ending),
        ours=kind == "lowering",
        line=line,
    )


def refusal(error: GuardError, case: Case) -> Rejected:
    advice = "The reference takes these arguments, so the program must too. Use `where` for a special value."
    return Rejected("outputs", f"At {case}:\n{error}\n{advice}", line=error.line or None)


def check_signature(program: Program, case: Case) -> None:
    """The outputs' count, shapes and dtypes are the reference's, and so are the inputs that it writes to."""
    written = traits(case.task).written
    got = [_type(output.dtype, output.shape) for output in program.outputs]
    want = [_type(dtype, result.shape) for dtype, result in zip(case.dtypes, case.exact, strict=True)]
    want = want[: len(want) - len(written)]
    if len(got) != len(want):
        message = f"The program returns ({', '.join(got)}); the reference, ({', '.join(want)}). At {case}."
        raise Rejected("outputs", message)
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        if ours != theirs:
            hint = _OTHER_DTYPE if program.outputs[index].shape == case.exact[index].shape else f"At {case}."
            raise Rejected("outputs", f"{_name(case, index)} is {ours}, but the reference's is {theirs}. {hint}")
    for index in sorted(set(program.mutated) ^ set(written)):
        name = case.task.inputs[index].name
        if index in written:
            advice = f"Write it with `store(..., into={name})` or `accumulate(..., into={name})`."
            raise Rejected(
                "outputs", f"At {case}:\nThe reference writes to `{name}`, and the program does not. {advice}"
            )
        raise Rejected("outputs", f"The program writes to `{name}`, which the reference leaves as it is.")


def results_of(program: Program, case: Case, wide: bool = False, **options: Any) -> tuple[Tensor, ...]:
    """The program's meaning: its outputs, and then the inputs that it writes to."""
    buffers = {store.target.buffer.argument: store.target.buffer for block in program.blocks for store in block.stores}
    written = (View(buffers[index], buffers[index].shape) for index in program.mutated)
    returning = dataclasses.replace(program, outputs=(*program.outputs, *written))
    arguments = widen(case.task, case.arguments) if wide else dequantized(case.arguments)
    try:
        return meaning(returning, arguments, **options)
    except IndexError as error:
        raise Rejected("algebra", f"{error}, at {case}.") from None
    except GuardError as error:
        raise refusal(error, case) from None


def check_meaning(program: Program, case: Case, watch: Watch | None = None) -> Shares:
    """The algebra check. It compiles nothing."""

    def check(results: Sequence[Tensor]) -> dict[int, Reading]:
        return {index: _algebra_reading(got, index, case, case) for index, got in enumerate(results)}

    try:
        require_defined(program)
    except ProgramError as error:
        raise Rejected("program", f"At {case}:\n{error}", line=error.line or None) from None
    kept = traits(case.task).kept
    results = results_of(program, case, wide=True, rounded=kept, watch=watch)
    readings = check(results)
    doubted = list(_reports(readings))
    # Many values of 16 bits are exact ties, and the leeway for a sum of those could hide a mistake: hence the nudge.
    for inputs in (case, case.nudged) if doubted and case.decisions.any else ():
        run = partial(results_of, program, inputs, wide=True, rounded=kept)
        limits, leeway = list(map(exact_limits, inputs.exact)), inputs.decisions.in_fp32(case.ties_are_firm)
        settled = inputs.decisions.unflipped(results if inputs is case else run(), limits, leeway, run)
        readings |= {index: _algebra_reading(settled[index], index, inputs, case) for index in doubted}
        if _reports(readings):
            break
    if _reports(readings):
        readings = _despite_cancellation(program, case, results, check, FP64_BITS) or readings
    if wrong := {at: _swap(results[at], case) or report for at, report in _reports(readings).items()}:
        right = ", ".join(str(index + 1) for index in range(len(program.outputs)) if index not in wrong)
        endings = [f"Outputs that are right: {right}."] * bool(right) + [_ONLY_AT_EXTREMES] * case.extreme
        endings += [_CAST_COUNTS] * bool(kept) + [_ORDER_COUNTS] * case.decisions.orders
        reject("algebra", case, wrong, " ".join(endings))
    return {"algebra": max(reading.share for reading in readings.values())}


def _algebra_reading(got: Tensor, index: int, inputs: Case, case: Case) -> Reading:
    """`inputs` are the case's own, or its nudged ones. The allowances are worked out only for a mismatch."""
    want = inputs.exact[index]
    reading = check_algebra(got, want)
    if not want.is_floating_point():
        return reading
    if not reading.report:
        varied = reading if case.extreme else check_variation(got, want)
        return varied if varied.report else reading
    got = want.where(case.excused(index, got), got)
    # An element that is small because large terms cancel is allowed their error, up to that of the largest results.
    most = ALGEBRA_LIMIT * rms(want.nan_to_num(0, 0, 0))
    if not (reading := check_algebra(got, want)).report or check_algebra(got, want, most).report:
        return reading
    return check_algebra(got, want, case.sensitivity[index].clamp(max=most))


def check_kernels(executable: Executable, case: Case) -> Shares:
    """The rounding and lowering checks, on a run in guarded memory."""
    results = run_guarded(executable, case)
    readings = check_precision(executable.program, case, results)
    if reports := _reports(readings):
        reject("lowering", case, reports, _backends(executable))
    checks = {"rounding": readings, "lowering": _check_lowering(executable, results, case)}
    return {check: max(reading.share for reading in some.values()) for check, some in checks.items() if some}


def check_precision(
    program: Program, case: Case, results: Sequence[Tensor], check: Check | None = None
) -> dict[int, Reading]:
    """Applies a check, by default the rounding check, to results that were computed in fp32.

    Raises if the program itself accounts for a mismatch. So a report among the readings is not the author's fault.
    """

    def read(results: Sequence[Tensor]) -> dict[int, Reading]:
        judge = check or (lambda some: dict(enumerate(map(check_rounding, some, case.expected))))
        readings = judge(results)
        return judge(unflipped(program, case, results)) if _reports(readings) and case.decisions.any else readings

    def as_far_off(dtype: torch.dtype) -> bool:
        """Whether PyTorch is, when it does just what the program says."""
        own = read(results_of(program, case, rounded=True, dtype=dtype))
        return bool(_reports(own)) or any(own[at].share >= _NEARLY * readings[at].share for at in reports)

    readings = read(results)
    if not (reports := _reports(readings)):
        return readings
    if as_far_off(torch.float64):
        reject("rounding", case, reports, _STORES_LOSE)
    if accepted := _despite_cancellation(
        program, case, results, read, FP32_BITS, _ON_PROBES if check else _BEYOND_PYTORCH
    ):
        return accepted
    if as_far_off(torch.float32):
        reject("rounding", case, reports, ARITHMETIC_LOSES)
    return readings


def _despite_cancellation(
    program: Program, case: Case, results: Sequence[Tensor], check: Check, bits: int, beyond: int = _BEYOND_PYTORCH
) -> dict[int, Reading] | None:
    """For results that fail a check, from arithmetic of so many bits. None unless cancellation is the cause.

    If it is, they pass as long as the reference loses as much in such arithmetic. Otherwise the program is rejected.
    """
    errors = list(map(deviation, results, case.exact))

    def within(leeways: Sequence[Tensor]) -> dict[int, Reading]:
        parts = zip(results, case.exact, errors, leeways, strict=True)
        return check([got.where(error > leeway, want) for got, want, error, leeway in parts])

    if not (found := _cancellation(program, case, errors, bits)) or _reports(within(found.effects)):
        return None
    noise = [math.ldexp(beyond, FP32_BITS - bits) * x for x in case.fp32_noise]
    if _reports(readings := within(list(map(torch.minimum, found.effects, noise)))):
        reject("rounding", case, _reports(check(results)), str(found.step), found.step.line)
    return readings


def _cancellation(program: Program, case: Case, errors: Sequence[Tensor], bits: int) -> Cancellation | None:
    wide = bits == FP64_BITS
    rounded = traits(case.task).kept if wide else True
    return find_cancellation(lambda watch: results_of(program, case, wide, rounded=rounded, watch=watch), errors, bits)


def check_sums(executable: Executable, case: Case) -> None:
    """The lowering check alone, for inputs on which PyTorch's own rounding leaves little of the result."""
    _check_lowering(executable, run_guarded(executable, case), case)


def check_ties(executable: Executable, case: Case) -> None:
    """The indices alone, on inputs that make exact ties which no rounding can part."""
    indices = [(at, expected) for at, expected in enumerate(case.expected) if expected.indices]
    results = unflipped(executable.program, case, run_guarded(executable, case), ties_are_firm=True) if indices else ()
    if reports := _reports({at: check_rounding(results[at], expected) for at, expected in indices}):
        reject("lowering", case, reports, _backends(executable))


def unflipped(program: Program, case: Case, results: Sequence[Tensor], ties_are_firm: bool = False) -> Sequence[Tensor]:
    """The results, but right wherever they are off only because a close decision fell another way."""
    if not case.decisions.any:
        return results
    limits = list(map(rounding_limits, case.expected))
    run = partial(results_of, program, case, rounded=True, dtype=torch.float32)
    return case.decisions.unflipped(results, limits, case.decisions.in_own_dtype(ties_are_firm), run)


def _reports(readings: Mapping[int, Reading]) -> dict[int, str]:
    return {index: reading.report for index, reading in readings.items() if reading.report}


def _check_lowering(executable: Executable, results: Sequence[Tensor], case: Case) -> dict[int, Reading]:
    program, rounds, expected = executable.program, traits(case.task).rounds, case.expected
    # In a bf16 task, fp32's own error is usually far inside the limit, so a statistic of any size can be held to it.
    statistics = [at for at, x in enumerate(results) if (x.dtype, case.task.dtype) == (torch.float32, torch.bfloat16)]
    indices = [at for at, x in enumerate(results) if lowering_applies(x) or at in statistics or expected[at].indices]
    rounded = results_of(program, case, rounded=True) if indices else ()
    readings = {index: check_lowering(results[index], rounded[index], expected[index]) for index in indices}
    if not _reports(readings):
        return readings
    in_fp32 = results_of(program, case, rounded=True, dtype=torch.float32)
    if doubted := [index for index in statistics if readings[index].report]:
        # Not one that follows a 16-bit store or cast, though: among few elements, one flipped bit is over the limit.
        # Nor a small difference of large terms, on which PyTorch in fp32 comes near the limit too.
        unrounded = results_of(program, case)
        for index in doubted:
            cancels = check_lowering(in_fp32[index], rounded[index], expected[index]).share > 1 / 64
            if rounds or cancels or not torch.allclose(rounded[index], unrounded[index], 2**-23, 0, True):
                del readings[index]

    def faithful_runs() -> Iterator[tuple[Sequence[Tensor], int]]:
        """Other runs of the meaning, each with how many times as far off a kernel may be."""
        yield in_fp32, 3
        # A decision that a kernel's own sums or roundings can turn is turned by every other nudge in fp32.
        for draw in range(_NUDGES if case.decisions.any else program.passes > 1):
            dtype = torch.float32 if case.decisions.any else torch.float64
            # A kernel may turn every value that is exactly on a boundary, where a nudge turns half of them.
            margin = 2 if rounds or any(one.indices for one in expected) else 1
            yield results_of(program, case.nudge(draw + 1), rounded=True, dtype=dtype), margin
        if found := _cancellation(program, case, list(map(deviation, results, rounded)), FP32_BITS):
            yield list(map(torch.add, rounded, found.effects)), 1

    runs = faithful_runs()
    while reports := _reports(readings):
        if not (run := next(runs, None)):
            reject("lowering", case, reports, _backends(executable))
        readings |= {at: check_lowering(results[at], rounded[at], expected[at], run[0][at], run[1]) for at in reports}
    return readings


def run_guarded(executable: Executable, case: Case) -> list[Tensor]:
    """The outputs, and then the inputs that the program writes to."""
    program, memory = executable.program, GuardedMemory()
    arguments = [memory.copy(value) if isinstance(value, Tensor) else value for value in case.arguments]
    outputs = executable.run(arguments, allocate=memory.allocate)
    faults = [
        f"A kernel changed the input `{entry.name}`."
        for index, entry in enumerate(case.task.inputs)
        if index not in program.mutated and not same_bits(arguments[index], case.arguments[index])
    ]
    got, want = ([_type(output.dtype, output.shape) for output in each] for each in (outputs, program.outputs))
    if got != want:
        faults.append(f"The kernels returned ({', '.join(got)}), where the program returns ({', '.join(want)}).")
    if breach := memory.breach():
        faults.append(breach)
    if faults:
        raise Rejected("lowering", _report(case, faults, _backends(executable)), ours=True)
    return [*outputs, *(torch.as_tensor(arguments[index]) for index in program.mutated)]


def largest_tensor(program: Program) -> int:
    """The elements of the largest matrix that `meaning` has to hold."""
    stored = [math.prod(store.target.buffer.shape) for block in program.blocks for store in block.stores]
    return max([*stored, *(block.rows * block.width for block in program.blocks)], default=0)


def _swap(got: Tensor, case: Case) -> str:
    for index, want in enumerate(case.exact):
        if got.shape == want.shape and not check_algebra(got, want).report:
            return f"it holds the values of the reference's {_name(case, index).lower().removeprefix('the ')}"
    return ""


def _report(case: Case, reports: Sequence[str], ending: str) -> str:
    shown = [report.replace("\n", ";\n  ") + "." * (not report.endswith(".")) for report in reports[:_REPORTED_OUTPUTS]]
    return "\n".join(filter(None, [f"At {case}:", *shown, ending]))


def _backends(executable: Executable) -> str:
    return "Launches: " + ", ".join(f"line {launch.line} on {launch.backend}" for launch in executable.launches) + "."


def _name(case: Case, index: int) -> str:
    written = traits(case.task).written
    if index >= (count := len(case.exact) - len(written)):
        return f"The input `{case.task.inputs[written[index - count]].name}`"
    return f"Output {index + 1} of {count}" if count > 1 else "The output"


def _type(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return f"{DTYPE_NAMES.get(dtype, dtype)}{list(shape)}"
