"""Whether a contender computes what the reference does, about as accurately as eager PyTorch."""

from collections.abc import Sequence

from torch import Tensor

from coda_agent.errors import CodaError
from coda_agent.primitives import Argument
from coda_agent.primitives.comparison import ROUNDING_LIMITS, roundoff
from coda_agent.quantized.tensor import dequantized
from coda_agent.tasks import Task

# Eager's error in so few elements may be tiny by chance, so it counts as at least one rounding.
_FEW_ELEMENTS = 64
_LEAST_ERROR = 2**-18


class Wrong(CodaError):
    """A contender's output is not the reference's."""

    exit_status = 1


class Expected:
    """The reference in fp32, and for each output the limits on the rms error and on the largest."""

    def __init__(self, task: Task, arguments: Sequence[Argument]) -> None:
        arguments = dequantized(arguments)
        wide = [each.float() if isinstance(each, Tensor) and each.is_floating_point() else each for each in arguments]
        self._outputs = task.reference(*wide)
        self._limits = []
        for eager, exact in zip(task.reference(*arguments), self._outputs, strict=True):
            unit = roundoff(task.dtype) if exact.numel() < _FEW_ELEMENTS else _LEAST_ERROR
            trios = zip(ROUNDING_LIMITS, _sizes(eager - exact), _sizes(exact), strict=True)
            self._limits.append([factor * max(error, unit * size) for factor, error, size in trios])

    def require(self, outputs: Sequence[Tensor | None]) -> None:
        """None stands for an output that the contender is known to lack."""
        if len(outputs) != len(self._outputs):
            raise Wrong(f"it gives {len(outputs)} outputs, and the reference {len(self._outputs)}")
        for number, (got, exact, limits) in enumerate(zip(outputs, self._outputs, self._limits, strict=True), 1):
            if got is None:
                continue
            if got.shape != exact.shape:
                raise Wrong(f"output {number} is {list(got.shape)}, and the reference's {list(exact.shape)}")
            for kind, error, limit in zip(("rms", "largest"), _sizes(got - exact), limits, strict=True):
                if not error <= limit:
                    raise Wrong(f"output {number}'s {kind} error is {error:.3g}, and {limit:.3g} is allowed")


def _sizes(values: Tensor) -> tuple[float, float]:
    """The rms, and the largest magnitude."""
    return values.norm().item() / values.numel() ** 0.5, values.norm(float("inf")).item()
