"""Programs as users call them, loaded or exported. A call that needs no gradient goes straight to the kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_agent.compiler.runtime.derivative import Derivative, Derive
from coda_agent.compiler.runtime.gradients import Gradients
from coda_agent.compiler.runtime.kernel import Kernel, refuse_tangents
from coda_agent.compiler.runtime.ops import ProgramOp, bare, needs_gradient
from coda_agent.compiler.toolchain.cache import digest
from coda_agent.errors import InputError
from coda_agent.primitives.ir import quantization_of

FORMAT = 1  # of the derivatives in an export

# By name. An op's name can be registered only once, so equal programs share theirs.
_PROGRAMS: dict[str, Gradients] = {}


class Loaded(Kernel):
    """What `coda_agent.load` gives. `derivatives`, `derive` and `refused` are as for `Gradients`.

    The `version` of `derive` is part of its ops' names, since torch.compile's cache outlives an upgrade.
    """

    def __init__(
        self,
        source: str,
        backend: str | None = None,
        check_indices: bool = True,
        guards: str | None = None,
        derivatives: Sequence[Derivative] = (),
        derive: Derive | None = None,
        version: str = "",
        refused: Mapping[int, str] = {},
    ) -> None:
        super().__init__(source, backend, check_indices=check_indices, guards=guards)
        self._fields = source, backend, check_indices, guards, tuple(derivatives), derive, version, refused
        content = *self._fields[:5], bool(derive), version, refused
        self._name = f"coda_agent::program_{digest(repr(content).encode())[:16]}"
        bare_kernel = Kernel(source, backend, check_indices=check_indices, guards=guards)
        _PROGRAMS.setdefault(self._name, Gradients(self._name, bare_kernel, derivatives, derive, refused, ProgramOp))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._fields

    def _run_compiled(self, arguments: Sequence[Any]) -> Any:
        # Only an export has an op on a weight's parts. Dynamo cannot ask a symbolic number for an attribute.
        if any(quantization_of(x) for x in arguments if isinstance(x, Tensor)):
            return super()._run_compiled(arguments)
        return _traced(self._name, True, arguments)

    def _run_with_gradients(self, arguments: Sequence[Any]) -> Any:
        return bare(_outputs(self._name, True, arguments))


class DifferentiableOp:
    """An exported op with its `derivatives`, each as the fields of a `Derivative`. Exports import this class."""

    def __init__(
        self, forward: ProgramOp, format: int, derivatives: Sequence[Mapping[str, Any]], refused: Mapping[int, str] = {}
    ) -> None:
        if format > FORMAT:
            raise InputError(
                f"this module has format {format}, and this version reads up to {FORMAT}; upgrade coda-agent"
            )
        self._op, self._name = forward.op, forward.name
        self._kinds = [str(parameter.type) for parameter in forward.op._schema.arguments]
        known = [Derivative(**fields) for fields in derivatives]
        _PROGRAMS.setdefault(self._name, Gradients(self._name, forward.kernel, known, None, refused, type(forward)))

    def __call__(self, *arguments: Any) -> Any:
        if not needs_gradient(arguments):
            return self._op(*arguments)
        typed = list(map(_as_declared, self._kinds, arguments))
        if torch.compiler.is_compiling():
            return _traced(self._name, False, typed)
        refuse_tangents(typed)
        return bare(_outputs(self._name, False, typed))


def _as_declared(kind: str, argument: Any) -> Any:
    """A number of the op's own type, as the dispatcher would make it. A tensor that needs a gradient stays one."""
    if kind == "Tensor" or (isinstance(argument, Tensor) and argument.requires_grad):
        return argument
    return float(argument) if kind == "float" else int(argument) if isinstance(argument, Tensor) else argument


def _outputs(name: str, aliasing: bool, arguments: Sequence[Any]) -> list[Tensor]:
    """With `aliasing`, an output that views an argument is that view, and not a copy of it."""
    outputs, views = _PROGRAMS[name](arguments)
    for at, view in enumerate(views if aliasing else ()):
        if view.buffer.argument is not None and all(type(size) is int for size in view.buffer.shape):
            outputs[at] = view.of(arguments[view.buffer.argument])
    return outputs


def _traced(name: str, aliasing: bool, arguments: Sequence[Any]) -> Any:
    """Dynamo sees one op. That is a composite, so the tracers after it see the ops that `Gradients` chooses."""
    kinds = "".join(["t" if isinstance(x, Tensor) else "f" if isinstance(x, float) else "i" for x in arguments])
    groups = [[x for x, kind in zip(arguments, kinds, strict=True) if kind == wanted] for wanted in "tfi"]
    return bare(torch.ops.coda_agent.program(name, aliasing, kinds, *groups))


def _composite(name: str, aliasing: bool, kinds: str, *groups: Sequence[Any]) -> list[Tensor]:
    remaining = dict(zip("tfi", map(iter, groups), strict=True))
    return _outputs(name, aliasing, [next(remaining[kind]) for kind in kinds])


_LIBRARY = torch.library.Library("coda_agent", "FRAGMENT")
_LIBRARY.define("program(str name, bool aliasing, str kinds, Tensor(a!)[] tensors, float[] f, int[] i) -> Tensor[]")
_LIBRARY.impl("program", _composite, "CompositeImplicitAutograd")
