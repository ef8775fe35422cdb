"""`coda_agent::region`, the op that stands for a region in a compiled graph.

Its first argument holds all that it needs, so a graph from Inductor's cache runs in any process. It is defined through
`Library`, since `custom_op` would add more host time than a launch takes.
"""

import dataclasses
import functools
import json
import operator
import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from coda_agent.compiler.runtime import choices
from coda_agent.compiler.runtime.kernel import MAX_REMEMBERED, Kernel
from coda_agent.errors import CodaError, GuardError


@dataclass(frozen=True)
class Fused:
    """A region as the op runs it: by the first program whose guards hold, or else by PyTorch's own operators."""

    key: str
    programs: Sequence[Sequence[Any]]  # each one's source and guards
    code: str  # defines `reference`
    numbers: Sequence[int]  # the places of the arguments that are no tensors

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    def emit(self, graph: fx.Graph, arguments: Sequence[Any], outputs: int) -> list[fx.Node]:
        tensors = [x for at, x in enumerate(arguments) if at not in self.numbers]
        call = graph.call_function(REGION, (self.text, tensors, [arguments[at] for at in self.numbers]))
        return [graph.call_function(operator.getitem, (call, index)) for index in range(outputs)]


class Runner:
    def __init__(self, text: str) -> None:
        self.fused = Fused(**json.loads(text))
        self.kernels = [kernel_of(*program) for program in self.fused.programs]
        self.refusals: dict[Hashable, int] = {}  # by sizes: how many of the kernels have refused them
        scope: dict[str, Any] = {"torch": torch}
        exec(self.fused.code, scope)  # we printed it from the traced graph; nothing in it is from a library
        self.reference = scope["reference"]

    def __call__(self, arguments: list[Any], on_cpu: bool) -> list[Tensor]:
        for index in range(self.refusals.get(_sizes(arguments), 0) if self.refusals else 0, len(self.kernels)):
            try:
                return outputs_of(self.kernels[index], arguments, on_cpu)  # on a GPU, checking an index would wait
            except CodaError as error:
                self._refuse(arguments, index + 1, error)
        outputs = self.plainly([x.contiguous() if isinstance(x, Tensor) else x for x in arguments])
        return [output.clone(memory_format=torch.contiguous_format) for output in outputs]

    def plainly(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        outputs = self.reference(*arguments)
        return [outputs] if isinstance(outputs, Tensor) else outputs

    def arguments(self, tensors: list[Any], numbers: Sequence[Any]) -> list[Any]:
        for at, number in zip(self.fused.numbers, numbers, strict=True):
            tensors.insert(at, number)
        return tensors

    def _refuse(self, arguments: Sequence[Any], refusals: int, error: CodaError) -> None:
        last = refusals == len(self.kernels)
        if (last or not isinstance(error, GuardError)) and refusals not in self.refusals.values():
            instead = "unfused" if last else "the rewriter's program"
            message = f"region {self.fused.key} runs {instead} at some sizes, such as {_sizes(arguments)}: {error}"
            warnings.warn(message, stacklevel=1)
        if len(self.refusals) < MAX_REMEMBERED:
            self.refusals[_sizes(arguments)] = refusals


def outputs_of(kernel: Kernel, arguments: Sequence[Any], check_indices: bool) -> list[Tensor]:
    """Each is contiguous, and shares memory with nothing."""
    executable = kernel.executable(*arguments)
    outputs = list(executable.run(arguments, None, check_indices))
    for index in executable.borrowed_outputs:
        outputs[index] = outputs[index].clone(memory_format=torch.contiguous_format)
    return outputs


def _sizes(arguments: Sequence[Any]) -> Hashable:
    return tuple(tuple(x.shape) if isinstance(x, Tensor) else x for x in arguments)


runner_of = functools.cache(Runner)


@functools.cache
def kernel_of(source: str, guards: str | None) -> Kernel:
    return Kernel(source, guards=guards)


@functools.cache
def say_that_it_is_slow() -> None:
    warnings.warn("on a CPU, coda-agent runs its kernels in Triton's interpreter, which is very slow", stacklevel=1)


def _run(text: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    runner, on_cpu = runner_of(text), tensors[0].is_cpu
    if on_cpu:
        say_that_it_is_slow()
    token = choices.in_step.set(True)
    try:
        return runner(runner.arguments(tensors, numbers) if numbers else tensors, on_cpu)
    finally:
        choices.in_step.reset(token)


def _empty_outputs(text: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    runner = runner_of(text)
    outputs = runner.plainly(runner.arguments([x.new_empty(x.shape) for x in tensors], numbers))
    return [output.new_empty(output.shape) for output in outputs]


_LIBRARY = torch.library.Library("coda_agent", "FRAGMENT")
# Plans are tuned for the order of the traced strides. Any padding that Inductor adds to them is harmless.
_LIBRARY.define(
    "region(str fused, Tensor[] tensors, Scalar[] numbers) -> Tensor[]", tags=[torch.Tag.needs_fixed_stride_order]
)
_LIBRARY.impl("region", _run, "CompositeExplicitAutograd")
torch.library.register_fake("coda_agent::region", _empty_outputs, lib=_LIBRARY)
REGION = torch.ops.coda_agent.region.default
