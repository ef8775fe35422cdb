"""A program as a callable on tensors."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from coda_agent.compiler.emit.portable.mainloops import fp32_precision
from coda_agent.compiler.memory import TMA_ALIGNMENT
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.classes import class_of
from coda_agent.compiler.runtime.executable import Executable, capturing, device_of, materialized
from coda_agent.compiler.runtime.tuning import lower
from coda_agent.compiler.target import Target
from coda_agent.errors import InputError
from coda_agent.primitives import Argument, parse, verify
from coda_agent.primitives.ir import Program, parts_of, quantization_of
from coda_agent.primitives.saving import saving
from coda_agent.primitives.verifier import check_assertions

MAX_REMEMBERED = 1024
PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
PYTHON_DISPATCH = torch._C.DispatchKey.Python
UNTRACEABLE = "a tracer cannot see the launches of a program from `coda_agent.load`: export its run, and trace that"


class Kernel:
    """Each new combination of dtypes, shapes and strides is verified and lowered once; compiled code is shared.

    With `check_indices=False` a call never waits for the GPU, and an index out of range gives NaN instead of an error.
    `guards` is a second program, of `assert` lines alone, that the arguments' sizes must meet. `saved` names the
    values that it returns after its outputs, for a backward pass.
    """

    def __init__(
        self,
        source: str,
        backend: str | None = None,
        tune: bool = True,
        check_indices: bool = True,
        guards: str | None = None,
        saved: Sequence[str] = (),
    ) -> None:
        self.source, self.backend, self.tune, self.check_indices = source, backend, tune, check_indices
        self.guards, self.saved, self._syntax = guards, tuple(saved), parse(source)
        self._guards = parse(guards) if guards else None
        self._executables: dict[Hashable, Executable] = {}
        self._plans: dict[Hashable, dict[int, Plan]] = {}  # by size class
        self._multiplies_fp32 = False  # until then, PyTorch's setting for that need not be read

    def __reduce__(self) -> tuple[Any, ...]:
        """Loaded machine code belongs to one process, so a copy starts without."""
        return type(self), (self.source, self.backend, self.tune, self.check_indices, self.guards, self.saved)

    def __call__(self, *arguments: Argument) -> Any:
        if torch.compiler.is_compiling():
            return self._run_compiled(arguments)
        if torch._C._is_torch_function_mode_enabled():  # such as a default device, which slows every tensor's attribute
            if get_proxy_mode():
                raise InputError(UNTRACEABLE)
            with torch._C.DisableTorchFunction():
                return self._run(arguments)
        return self._run(arguments)

    def _run_compiled(self, arguments: Sequence[Argument]) -> Any:
        return torch.compiler.disable(self._run)(arguments)

    def _run(self, arguments: Sequence[Argument]) -> Any:
        if torch._C._is_tracing():
            raise InputError(UNTRACEABLE)
        if forward_ad._current_level >= 0:
            refuse_tangents(arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self._run_with_gradients(arguments)
        executable = self._executables.get(self._key(arguments)) or self._lower(arguments)
        outputs = executable.run(arguments, None, self.check_indices)
        return outputs[0] if len(outputs) == 1 else outputs

    def _run_with_gradients(self, arguments: Sequence[Argument]) -> Any:
        raise InputError(
            "a bare `Kernel` has no gradient: get the program from `coda_agent.load`, or detach its inputs"
        )

    def executable(self, *arguments: Argument) -> Executable:
        return self._executables.get(self._key(arguments)) or self._lower(arguments)

    def precision(self) -> Hashable:
        """All that an executable depends on, besides its arguments."""
        return self._multiplies_fp32 and fp32_precision()

    def _key(self, arguments: Sequence[Any]) -> Hashable:
        try:
            signatures = [
                (x.dtype, x.shape, x.stride(), x.device, address % TMA_ALIGNMENT, x.is_neg())
                if type(x) in PLAIN_TENSORS and (address := x.data_ptr())
                else _signature(x)
                for x in arguments
            ]
        except RuntimeError:  # a sparse tensor, for one, has no address
            check_tensors(arguments)
            raise
        return self.precision(), *signatures

    def _lower(self, given: Sequence[Argument]) -> Executable:
        lazy = tuple(index for index, argument in enumerate(given) if _is_lazy(argument))
        arguments = materialized(given, lazy)
        check_tensors(arguments)
        if self._guards:
            check_assertions(self._guards, arguments)
        device = device_of(arguments)
        with torch.no_grad():
            program = saving(verify(self._syntax, arguments), self.saved)
            self._multiplies_fp32 |= _multiplies_fp32(program)
            size_class = device, self.precision(), class_of(program, arguments)
            plans = self._plans.get(size_class)
            executable = lower(program, arguments, Target.of(device), self.backend, self.tune and not plans, plans)
        arguments.clear()  # lowering leaves cycles that hold this list, which would keep the tensors alive
        executable = replace(executable, lazy=lazy) if lazy else executable
        if plans or not capturing(device):  # nothing can be tuned during a capture, so a later call should try again
            remember(self._plans, size_class, plans or executable.plans)
            remember(self._executables, self._key(given), executable)
        return executable


def remember(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(table) >= MAX_REMEMBERED:
        table.pop(list(table)[0], None)  # noqa: RUF015  (an iterator would fail if another thread added an entry)
    table[key] = value


def _multiplies_fp32(program: Program) -> bool:
    return any(term.left.dtype == torch.float32 for block in program.blocks for term in block.terms)


def _signature(argument: Argument) -> Any:
    if not isinstance(argument, Tensor):
        return argument if isinstance(argument, int) else type(argument)
    if quantization := quantization_of(argument):  # its parts are contiguous and aligned
        return argument.dtype, argument.shape, argument.device, quantization, bool(parts_of(argument)[0].data_ptr())
    address = argument.data_ptr()
    alignment = address % TMA_ALIGNMENT if address else None
    return argument.dtype, argument.shape, argument.stride(), argument.device, alignment, _is_lazy(argument)


def _is_lazy(argument: Argument) -> bool:
    """Whether PyTorch, or a subclass, works out a tensor's value as it is read, so that its memory is not its value."""
    if not isinstance(argument, Tensor) or quantization_of(argument):
        return False
    return argument.is_neg() or argument._is_zerotensor() or torch._C._dispatch_keys(argument).has(PYTHON_DISPATCH)


def check_tensors(arguments: Sequence[Argument]) -> None:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    for tensor in tensors:
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            raise InputError("kernels have no rules for the transforms of `torch.func`, such as `grad` and `vmap`")
        for part in parts_of(tensor) if quantization_of(tensor) else [tensor]:
            if part.layout != torch.strided or (not part.data_ptr() and part.numel() and not part.is_meta):
                name = type(tensor).__name__
                raise InputError(f"kernels take dense tensors, and this {name} has no plain memory of its own")
    if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
        raise InputError(f"a kernel's tensors are on one device, but these are on {' and '.join(sorted(devices))}")


def refuse_tangents(arguments: Sequence[Any]) -> None:
    for index, argument in enumerate(arguments):
        if isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None:
            raise InputError(f"kernels have no forward-mode derivative, but argument {index + 1} has a tangent")
