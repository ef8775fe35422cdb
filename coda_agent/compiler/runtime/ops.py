"""Functions that are `torch.library` ops to whatever traces or watches them, and plain calls otherwise.

A custom op's own Python takes longer on the host than our launches do.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from coda_agent.compiler.runtime import fakes
from coda_agent.compiler.runtime.kernel import PLAIN_TENSORS, Kernel, refuse_tangents
from coda_agent.compiler.runtime.overlaps import check_apart
from coda_agent.errors import InputError
from coda_agent.primitives import parse
from coda_agent.primitives.ir import Described, Program, quantization_of

# For each type in a schema, the values that the dispatcher would pass on as they are.
UNCONVERTED = {
    "Tensor": PLAIN_TENSORS,
    "Optional[Tensor]": PLAIN_TENSORS | {type(None)},
    "float": frozenset({float}),
    "int": frozenset({int}),
}
UNDECLARED_WRITE = (
    "this module does not declare that it writes an input, so torch.compile, autograd and autocast may lose the write: "
    "export its run again"
)


class Op:
    """It is set up like the result of `torch.library.custom_op`. A plain call goes to `direct`, if there is one."""

    def __init__(
        self, name: str, schema: str, run: Callable[..., Any], direct: Callable[..., Any] | None = None
    ) -> None:
        self._name, self._run, self._schema = name, direct or run, torch._C.parse_schema(name + schema)
        self._dispatched, parameters = run, self._schema.arguments
        self._names = [parameter.name for parameter in parameters]
        self._mutated = [parameter.name for parameter in parameters if parameter.is_write]
        self._op = torch.library.custom_op(name, run, mutates_args=self._mutated, schema=schema)
        self._types = [UNCONVERTED.get(str(parameter.type), frozenset()) for parameter in parameters]
        self._plain: dict[tuple[type, ...], bool] = {}  # by the arguments' types
        self._first_tensor = self._types.index(PLAIN_TENSORS) if PLAIN_TENSORS in self._types else None
        self._with_gradient: Callable[..., Any] = self._op

    def register_fake(self, empty_outputs: Callable[..., Any]) -> None:
        self._op.register_fake(empty_outputs)

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        def forward(ctx: Any, *arguments: Any) -> Any:
            outputs = self._run(*arguments)
            setup_context(ctx, arguments, outputs)
            return outputs

        self._op.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._name.rpartition(":")[2], (torch.autograd.Function,), methods)
        self._with_gradient = function.apply

    def __call__(self, *arguments: Any) -> Any:
        if forward_ad._current_level >= 0:  # PyTorch would drop the tangents
            refuse_tangents(arguments)
        if torch.compiler.is_compiling():
            # Inductor's cache goes by the call, and may hold a positional one to version 0.1's op of this name.
            return self._op(**dict(zip(self._names, arguments, strict=False)))
        if is_watched() or not self._are_plain(arguments):
            for types, argument in zip(self._types, arguments, strict=False):
                if float in types and needs_gradient([argument]):  # the dispatcher would take its value alone
                    raise InputError(f"{self._name} has no gradient for a float argument: detach it")
            return self._op(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self._with_gradient(*arguments)
        return self._run(*arguments)

    def _are_plain(self, arguments: Sequence[Any]) -> bool:
        key = tuple(map(type, arguments))
        plain = self._plain.get(key)
        if plain is None:
            plain = self._plain[key] = len(arguments) == len(self._types) and all(
                type(argument) in types or (types is PLAIN_TENSORS and quantization_of(argument))
                for argument, types in zip(arguments, self._types, strict=True)
            )
        return plain and self._first_tensor is not None and not arguments[self._first_tensor].is_meta


class WritingOp(Op):
    """An op that writes some of its arguments. `written` has each one's place, and that of any output that returns it.

    PyTorch differentiates only ops that write nothing. So where autograd is watching, a second op returns the new
    values too, and `copy_` puts them in place, by PyTorch's own rules.
    """

    def __init__(self, name: str, schema: str, run: Callable[..., Any], written: Mapping[int, int | None]) -> None:
        parsed = torch._C.parse_schema(name + schema)
        self._written, self._outputs = dict(written), len(parsed.returns)
        self._returns_written = any(output is not None for output in written.values())

        def declared(writes: Collection[int], outputs: int) -> str:
            typed = [f"{p.type}{f'(a{at}!)' * (at in writes)} {p.name}" for at, p in enumerate(parsed.arguments)]
            return f"({', '.join(typed)}) -> ({', '.join(['Tensor'] * outputs)})"

        super().__init__(name, declared(written, self._outputs), run)
        self.on_copies = Op(f"{name}_on_copies", declared((), self._outputs + len(written)), self._copying(run))

    def register_fake(self, empty_outputs: Callable[..., Any]) -> None:
        def checked(*arguments: Any) -> Any:
            check_apart(arguments, self._written)  # a compiler may copy one of two that overlap, and so hide it
            return empty_outputs(*arguments)

        super().register_fake(checked)
        self.on_copies.register_fake(self._copying(empty_outputs))

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
            ctx.set_materialize_grads(False)
            setup_context(ctx, self._copies(inputs), bare(output[: self._outputs]))

        def differentiate(ctx: Any, *upstream: Tensor | None) -> Any:
            if any(gradient is not None for gradient in upstream[self._outputs :]):
                raise RuntimeError(f"{self._name} has gradients for its outputs, but none for an input that it wrote")
            return backward(ctx, *upstream[: self._outputs])

        self.on_copies.register_autograd(differentiate, save)

    def __call__(self, *arguments: Any) -> Any:
        recorded = needs_gradient(arguments)
        outputs = self.on_copies(*arguments) if recorded else super().__call__(*arguments)
        if not (recorded or self._returns_written):
            return outputs
        results = listed(outputs)
        for copy, (index, output) in enumerate(self._written.items(), self._outputs):
            # A slice may be the whole tensor at the task's sizes, and not at these.
            place = output if output is not None and results[output].shape == arguments[index].shape else copy
            if recorded:
                arguments[index].copy_(results[place])
            if place == output:
                results[place] = arguments[index]
        return bare(results[: self._outputs])

    def _copies(self, arguments: Sequence[Any]) -> list[Any]:
        contiguous = torch.contiguous_format
        return [x.clone(memory_format=contiguous) if at in self._written else x for at, x in enumerate(arguments)]

    def _copying(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def on_copies(*arguments: Any) -> tuple[Tensor, ...]:
            check_apart(arguments, self._written)
            outputs = function(*(copies := self._copies(arguments)))
            return *listed(outputs), *(copies[index] for index in self._written)

        return on_copies


class ProgramOp:
    """What exported modules are made of. An op's outputs are contiguous, and share memory with nothing.

    The one exception is a written argument that the program returns whole. `written` is as for `WritingOp`, and
    the `options` are those of `Kernel`.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        source: str,
        guards: str | None = None,
        written: Mapping[int, int | None] = {},
        **options: Any,
    ) -> None:
        syntax, kernel = parse(source), Kernel(source, guards=guards, **options)
        self.name, self.kernel = name, kernel
        self._writes_undeclared = False  # exports of version 0.1 declare none, so it shows only in a call

        def run(*arguments: Any) -> Any:
            executable = kernel.executable(*arguments)
            self._writes_undeclared = bool(executable.program.mutated) and not written
            return bare(executable.run_owning(arguments, kernel.check_indices))

        def empty_outputs(*arguments: Any) -> Any:
            if not written and fakes.verified(syntax, arguments).mutated:
                raise InputError(UNDECLARED_WRITE)
            return bare(fakes.empty_outputs(syntax, arguments, kernel.saved))

        self.op = WritingOp(name, schema, run, written) if written else Op(name, schema, run)
        self.op.register_fake(empty_outputs)
        self.register_autograd = self.op.register_autograd
        for op in (self.op, self.op.on_copies) if isinstance(self.op, WritingOp) else (self.op,):
            self.adopt(op)

    @staticmethod
    def adopt(op: Op) -> None:
        """A subclass may teach each of a program's ops, the backward one too, to take a kind of tensor."""

    def register_fake(self, empty_outputs: Callable[..., Any]) -> None:
        """Exports of version 0.1 call this, with formulas that the verifier now works out."""

    def __call__(self, *arguments: Any) -> Any:
        outputs = self.op(*arguments)
        if self._writes_undeclared and (needs_gradient(arguments) or torch._C._is_any_autocast_enabled()):
            raise InputError(UNDECLARED_WRITE)
        return outputs


def schema_of(arguments: Sequence[Any], outputs: int, optional: int = 0) -> str:
    """For an op on arguments like these, which are followed by so many `optional` tensors."""
    types = [*map(_type_of, arguments), *["Tensor?"] * optional]
    return f"({', '.join(f'{kind} arg{at}' for at, kind in enumerate(types))}) -> ({', '.join(['Tensor'] * outputs)})"


def _type_of(argument: Any) -> str:
    if isinstance(argument, Tensor | Described):
        return "Tensor"
    return "float" if isinstance(argument, float) else "int"


def written_by(program: Program) -> dict[int, int | None]:
    """Each argument that the program writes, and the output that returns it whole."""
    whole = {view.buffer.argument: at for at, view in enumerate(program.outputs) if not view.steps}
    return {index: whole.get(index) for index in program.mutated}


def bare(outputs: Sequence[Tensor]) -> Any:
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def listed(outputs: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def needs_gradient(arguments: Sequence[Any]) -> bool:
    if torch.compiler.is_compiling():  # Dynamo cannot trace the quicker call below
        return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


def is_watched() -> bool:
    """Whether anything would miss a call that did not go through PyTorch's dispatcher."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )
