"""`coda_agent::region`, the op that stands for a region in a compiled graph.

Its first argument holds all that it needs, so a graph from Inductor's cache runs in any process. The dispatcher takes
longer than the launches do, so Inductor's code goes through it only while something watches.
"""

import copy
import dataclasses
import functools
import json
import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch._C._dynamo.guards import TensorGuards
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.virtualized import V

from coda_agent.compiler.memory import TMA_ALIGNMENT
from coda_agent.compiler.runtime import choices
from coda_agent.compiler.runtime.executable import Executable, HandedOver, capturing
from coda_agent.compiler.runtime.kernel import MAX_REMEMBERED, Kernel
from coda_agent.compiler.runtime.ops import is_watched
from coda_agent.errors import CodaError, GuardError
from coda_agent.graph.backend.weights import Packing
from coda_agent.primitives.ir import quantization_of
from coda_agent.quantized.expanding import joined


@dataclass(frozen=True)
class Fused:
    """A region as the op runs it: by the first program whose guards hold, or else by PyTorch's own operators."""

    key: str
    programs: Sequence[Sequence[Any]]  # each one's source and guards
    code: str  # defines `reference`
    numbers: Sequence[int]  # the places of the arguments that are no tensors
    packed: Sequence[Sequence[Any]] = ()  # each `Packing`, in order

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(dataclasses.asdict(self), separators=(",", ":"))

    def emit(
        self, graph: fx.Graph, arguments: Sequence[Any], outputs: int, parts: Mapping[int, Any] = {}
    ) -> list[fx.Node]:
        """The `parts` of the packed weights come after all the other tensors."""
        packed = [each[0] for each in self.packed]
        tensors = [x for at, x in enumerate(arguments) if at not in (*self.numbers, *packed)]
        tensors += [part for at in packed for part in parts[at]]
        call = graph.call_function(REGION, (self.text, tensors, [arguments[at] for at in self.numbers]))
        return [graph.call_function(operator.getitem, (call, index)) for index in range(outputs)]


class Caller:
    """Calls a kernel from one place in a graph, where the arguments are nearly always laid out as they were last time.

    Dynamo's guards tell that in far less time than the kernel takes to look them up.
    """

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self._last: tuple[Callable[..., bool], object, Executable] | None = None

    def __call__(self, arguments: Sequence[Any], tensors: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        on_cpu = tensors[0].is_cpu  # on a GPU, checking an index would wait
        alignments = [address % TMA_ALIGNMENT if address else None for address in map(Tensor.data_ptr, tensors)]
        unguarded = alignments, numbers, self.kernel.precision()
        if (last := self._last) and last[0](*tensors) and last[1] == unguarded:
            return _run_handing_over(last[2], arguments, tensors, on_cpu)
        if on_cpu:
            say_that_it_is_slow()
        token = choices.in_step.set(True)
        try:
            executable = self.kernel.executable(*arguments)
        finally:
            choices.in_step.reset(token)
        if not capturing(tensors[0].device):  # or its plans may be a stopgap
            guards = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self._last = guards.check, unguarded, executable
        return _run_handing_over(executable, arguments, tensors, on_cpu)


def _run_handing_over(
    executable: Executable, arguments: Sequence[Any], tensors: Sequence[Tensor], check: bool
) -> list[Tensor]:
    if arguments is not tensors and type(tensors) is HandedOver:
        tensors.clear()
    return executable.run_owning(arguments, check)


class Runner:
    def __init__(self, text: str) -> None:
        self.text, self.fused = text, Fused(**json.loads(text))
        self.callers = [Caller(kernel_of(*program)) for program in self.fused.programs]
        self.packed = [(packing := Packing(*each), packing.held) for each in self.fused.packed]
        self.refusals: dict[Hashable, int] = {}  # by sizes: how many of the kernels have refused them
        scope: dict[str, Any] = {"torch": torch}
        exec(self.fused.code, scope)  # we printed it from the traced graph; nothing in it is from a library
        self.reference = scope["reference"]

    def call(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        """The op, without the dispatcher's time unless something would miss it. It may empty the list of tensors."""
        if is_watched():
            return REGION(self.text, tensors, numbers)
        handed = HandedOver(tensors)
        tensors.clear()
        if not self.packed:
            return self.run(handed, numbers)
        with torch._C.DisableTorchFunctionSubclass():  # bitsandbytes' parameters are slow to give their addresses
            return self.run(handed, numbers)

    def run(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        arguments = self.arguments(type(tensors)(tensors), numbers) if numbers or self.packed else tensors
        for index in range(self.refusals.get(_sizes(arguments), 0) if self.refusals else 0, len(self.callers)):
            try:
                return self.callers[index](arguments, tensors, numbers)
            except CodaError as error:
                self._refuse(arguments, index + 1, error)
        outputs = self.plainly([x.contiguous() if isinstance(x, Tensor) else x for x in arguments])
        return [output.clone(memory_format=torch.contiguous_format) for output in outputs]

    def plainly(self, arguments: Sequence[Any]) -> Sequence[Tensor]:
        outputs = self.reference(*arguments)
        return [outputs] if isinstance(outputs, Tensor) else outputs

    def arguments(self, tensors: list[Any], numbers: Sequence[Any]) -> list[Any]:
        others = dict(zip(self.fused.numbers, numbers, strict=True))
        for packing, held in reversed(self.packed):
            others[packing.at] = joined(tensors[-len(packing.parts) :], packing.shape, held)
            del tensors[-len(packing.parts) :]
        for at in sorted(others):
            tensors.insert(at, others[at])
        return tensors

    def _refuse(self, arguments: Sequence[Any], refusals: int, error: CodaError) -> None:
        last = refusals == len(self.callers)
        if (last or not isinstance(error, GuardError)) and refusals not in self.refusals.values():
            instead = "unfused" if last else "the rewriter's program"
            message = f"region {self.fused.key} runs {instead} at some sizes, such as {_sizes(arguments)}: {error}"
            warnings.warn(message, stacklevel=1)
        if len(self.refusals) < MAX_REMEMBERED:
            self.refusals[_sizes(arguments)] = refusals


def _sizes(arguments: Sequence[Any]) -> Hashable:
    return tuple(tuple(x.shape) if isinstance(x, Tensor) else x for x in arguments)


runner_of = functools.cache(Runner)


def prepared(text: str) -> Callable[[list[Tensor], list[Any]], list[Tensor]]:
    """What Inductor's code calls in one place where the graph has the op."""
    runner = copy.copy(runner_of(text))
    runner.callers = [Caller(caller.kernel) for caller in runner.callers]
    return runner.call


@functools.cache
def kernel_of(source: str, guards: str | None) -> Kernel:
    return Kernel(source, guards=guards)


@functools.cache
def say_that_it_is_slow() -> None:
    warnings.warn("on a CPU, coda-agent runs its kernels in Triton's interpreter, which is very slow", stacklevel=1)


def _run(text: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    return runner_of(text).run(tensors, numbers)


def _write_call(node: Any, write_line: Callable[[str], None]) -> None:
    """For Inductor's Python code, which then reads the text once, as it is loaded.

    The code lets go beforehand of each tensor that it would free afterwards, so the call can free it sooner.
    """
    graph, name, (text, tensors, numbers) = V.graph, node.get_name(), node.codegen_args()
    code, freed = graph.wrapper_code, {x.get_name() for x in node.inputs} & set(graph.scheduler.buffer_names_to_free)
    spent = sorted(x for x in freed if x in graph.graph_inputs or code.can_reuse(graph.get_buffer(x)))
    graph.never_reuse_buffers.update(spent)
    while hasattr(code, "parent_wrapper"):
        code = code.parent_wrapper
    code.add_import_once(f"from {__name__} import prepared")
    code.header.writeline(f"region_{name} = prepared({text})")
    write_line(f"{name} = {tensors}")
    if spent:
        write_line(f"{' = '.join(spent)} = None")
    write_line(f"{name} = region_{name}({name}, {numbers})")


def _empty_outputs(text: str, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    runner = runner_of(text)
    arguments = runner.arguments([x.new_empty(x.shape) for x in tensors], numbers)
    outputs = runner.plainly(
        [tensors[0].new_empty(x.shape, dtype=x.dtype) if quantization_of(x) else x for x in arguments]
    )
    return [output.new_empty(output.shape) for output in outputs]


_LIBRARY = torch.library.Library("coda_agent", "FRAGMENT")
# Plans are tuned for the order of the traced strides. Any padding that Inductor adds to them is harmless.
_LIBRARY.define(
    "region(str fused, Tensor[] tensors, Scalar[] numbers) -> Tensor[]", tags=[torch.Tag.needs_fixed_stride_order]
)
_LIBRARY.impl("region", _run, "CompositeExplicitAutograd")
torch.library.register_fake("coda_agent::region", _empty_outputs, lib=_LIBRARY)
REGION = torch.ops.coda_agent.region.default
CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{REGION}"] = CustomCodegen(python=_write_call)
