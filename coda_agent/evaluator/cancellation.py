"""Finds the steps of a program at which large terms cancel, and what the last bits of those terms do to its results."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coda_agent.evaluator.branches import LARGEST_LOGIT
from coda_agent.primitives.comparison import deviation
from coda_agent.primitives.ir import Node
from coda_agent.primitives.meaning import Watch

FP32_BITS, FP64_BITS = 24, 53

_DOUBTFUL_BITS = 3  # of a term that a kernel has computed
_MOST_STEPS = 32
_STEPS = {"subtract": "subtraction", "add": "addition", "sum": "sum", "log": "logarithm of a number near 1"}
_WAYS_OUT = (
    "Take the difference before the terms grow large: subtract tiles before reducing them, or use `row_var`, "
    "`row_expectation`, `expm1` or `log1p`."
)
_MASKED_ROW = (
    "In a row that is all masked with a number such as -1e9, a logsumexp equals the maximum. With `m = row_max(x)` and "
    "`s = row_sumexp(x)`, write a softmax as `exp(x - m) / s`, and its logarithm as `(x - m) - log(s)`."
)

Run = Callable[[Watch | None], Sequence[Tensor]]


@dataclass(frozen=True)
class Step:
    """`place` counts the steps of one run. It is `masked` if huge negative numbers cancel there."""

    place: int
    name: str
    line: int
    masked: bool

    def __str__(self) -> str:
        cause = f"The cause is cancellation at line {self.line}: the {_STEPS[self.name]} leaves little but rounding."
        return f"{cause} {_MASKED_ROW if self.masked else _WAYS_OUT}"


@dataclass(frozen=True)
class Cancellation:
    """`effects` has how far each element can move. `step` accounts for the most of the errors."""

    effects: list[Tensor]
    step: Step


def find_cancellation(run: Run, errors: Sequence[Tensor], bits: int) -> Cancellation | None:
    """`run` gives the program's meaning in fp64, and `errors` are those of arithmetic that has so many bits."""
    plain = run(survey := _Shaker(bits))
    totals, scores = [torch.zeros_like(x, dtype=torch.float64) for x in plain], {}
    for step in survey.steps[: -_MOST_STEPS - 1 : -1]:
        up, down = (map(deviation, run(_Shaker(bits, step.place, sign)), plain) for sign in (1, -1))
        effects = list(map(torch.maximum, up, down))
        totals = list(map(torch.add, totals, effects))
        scores[step] = sum(int(((error > 0) & (x >= error)).sum()) for x, error in zip(effects, errors, strict=True))
    return Cancellation(totals, max(scores, key=scores.__getitem__)) if scores else None


class _Shaker:
    """Notes the steps that cancel. At one of them, it moves the terms by their doubtful bits."""

    def __init__(self, bits: int, place: int | None = None, sign: int = 0) -> None:
        self._bits, self._place, self._sign, self._met = bits, place, sign, 0
        self.steps: list[Step] = []

    def __call__(self, node: Node, operands: list[Tensor]) -> None:
        if (name := node.op.name) not in _STEPS or node.kind != "float":
            return
        self._met += 1
        if self._place not in (None, self._met) or not operands[0].numel():
            return
        # What fp32 holds exactly was not rounded, unless by fp64 too.
        sizes = [x.abs() * ((x != x.float()) | (self._bits == FP64_BITS)) for x in operands]
        if name == "sum":
            result, size = operands[0].sum(-1, keepdim=True), 4 * sizes[0].norm(dim=-1, keepdim=True)
        else:
            assert node.op.meaning
            result, size = node.op.meaning(*operands), sum(sizes[1:], sizes[0])
        size = size.where(8 * result.abs() < size, 0).nan_to_num_(0, 0)
        if size.any():
            masked = bool(((size > LARGEST_LOGIT) & (operands[0] < 0) & (result.abs() < 64)).any())
            self.steps.append(Step(self._met, name, node.line, masked and name != "sum"))
            shared_by = operands[0].shape[-1] if name == "sum" else 1
            operands[0] = operands[0] + size * math.ldexp(self._sign / shared_by, _DOUBTFUL_BITS - self._bits)
