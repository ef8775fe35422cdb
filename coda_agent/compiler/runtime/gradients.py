"""A program as ops that autograd can differentiate: one that saves what the backward pass reads, and one for that."""

import functools
import threading
import warnings
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from coda_agent.compiler.runtime.derivative import Derivative, Derive, NoDerivative, Part
from coda_agent.compiler.runtime.kernel import PLAIN_TENSORS, Kernel, check_tensors, remember
from coda_agent.compiler.runtime.ops import Op, ProgramOp, WritingOp, bare, listed, schema_of, written_by
from coda_agent.compiler.toolchain.cache import digest
from coda_agent.errors import InputError
from coda_agent.primitives import Program, parse
from coda_agent.primitives.differentiable import gradients, no_gradient, result_views, unseen
from coda_agent.primitives.ir import Described, View, described, quantization_of
from coda_agent.primitives.saving import places, saving, worth_saving
from coda_agent.primitives.sizes import Size
from coda_agent.primitives.verifier import check_assertions, needed_plain, verify

_AUTOGRAD = torch._C.DispatchKey.AutogradFunctionality
_NOT_CARRIED = "the module has no backward program for these gradients at these sizes and dtypes"
_SECOND = "a program's gradient cannot be differentiated again, so its backward pass refuses `create_graph=True`"


class GradientWarning(UserWarning):
    """PyTorch computes a program's gradients, since no backward program does. They are right, but slower."""


@dataclass(frozen=True)
class Recipe:
    """How calls of one kind are differentiated."""

    wanted: tuple[int, ...]  # the arguments that need a gradient
    kept: tuple[int, ...]  # those that the backward pass reads
    saved: tuple[str, ...]
    places: tuple[int, ...]  # of the saved values, among the forward op's outputs
    outputs: int  # how many of those are the program's own
    results: int


@dataclass(frozen=True)
class Call:
    op: ProgramOp
    outputs: tuple[View, ...]
    differentiated: bool


class Gradients:
    """`derivatives` come first, where one holds. Next comes what `derive` finds, and last PyTorch on the meaning.

    A backward pass that wants the gradient of an argument in `refused` raises, with the message that is there.
    The ops are of the class `op_type`, and have names that begin with `name`.
    """

    def __init__(
        self,
        name: str,
        kernel: Kernel,
        derivatives: Sequence[Derivative],
        derive: Derive | None,
        refused: Mapping[int, str],
        op_type: type[ProgramOp],
    ) -> None:
        self.name, self.kernel, self.derivatives, self.derive, self.op_type = name, kernel, derivatives, derive, op_type
        self.syntax, self.refused = parse(kernel.source), refused
        self._calls: dict[Hashable, Call] = {}
        self._ops: dict[str, ProgramOp] = {}  # never dropped, since a compiled graph may name one
        self._derived: list[Derivative] = []
        self._refusals: dict[Any, str] = {}
        self._warned, self._choosing = False, threading.Lock()

    def __call__(self, arguments: Sequence[Any]) -> tuple[list[Tensor], tuple[View, ...]]:
        """The program's outputs, and their views in its IR. The tensors may be a tracer's."""
        key = torch.is_grad_enabled(), *map(_signature, arguments)
        if not (call := self._calls.get(key)):
            call = self._call(arguments)
            if None not in key:
                remember(self._calls, key, call)
        with torch.set_grad_enabled(call.differentiated):
            return listed(call.op.op(*arguments))[: len(call.outputs)], call.outputs

    def _call(self, given: Sequence[Any]) -> Call:
        check_tensors([x for x in given if type(x) in PLAIN_TENSORS])
        arguments = list(map(described, given))
        needed = (at for at, x in enumerate(given) if isinstance(x, Tensor) and x.requires_grad)
        wanted = tuple(at for at in needed if torch.is_grad_enabled() and not quantization_of(given[at]))
        with self._choosing, unseen():
            if self.kernel.guards and None not in map(_signature, given):  # a tracer would wrap the error in its own
                check_assertions(parse(self.kernel.guards), arguments)
            program = verify(self.syntax, arguments)
            recipe = self._recipe(program, arguments, wanted)
            # It is made in any case: a graph in torch.compile's cache may name it, if its sizes turned out static.
            op = self._op(program, arguments, recipe)
            if recipe and any(isinstance(size, Size) for at in _tensors(arguments) for size in arguments[at].shape):
                # These sizes may come to values at which another derivative is needed, which reads other arguments.
                op = self._op(program, arguments, replace(recipe, kept=_tensors(arguments)))
        return Call(op, program.outputs, recipe is not None)

    def _recipe(self, program: Program, arguments: Sequence[Any], wanted: tuple[int, ...]) -> Recipe | None:
        results = result_views(program)
        floats = [at for at, view in enumerate(results) if view.dtype.is_floating_point]
        if not (wanted and floats):
            return None
        found = self.part(list(map(_concrete, arguments)), wanted, floats, worth_saving(program))
        kept, saved = (_tensors(arguments), ()) if isinstance(found, str) else (found.arguments, found.saved)
        return Recipe(wanted, kept, saved, tuple(places(program, saved)), len(program.outputs), len(results))

    def part(
        self,
        arguments: Sequence[Any],
        wanted: tuple[int, ...],
        upstream: Sequence[int],
        savable: Collection[str],
        readable: Collection[int] | None = None,
    ) -> Part | str:
        """The best backward program, or else why there is none. Once a forward pass has run, only some of its
        arguments are still `readable`, and only the `savable` values are there."""
        program = verify(self.syntax, arguments)
        if refusal := self.refusal(program, wanted):
            return refusal

        def can_run(part: Part) -> bool:
            return readable is None or (set(part.arguments) <= set(readable) and set(part.saved) <= set(savable))

        def first(derivatives: Sequence[Derivative]) -> Part | None:
            parts = (each.part(program, arguments, wanted) for each in derivatives if {*upstream} <= {*each.upstream})
            return next((part for part in parts if part and can_run(part)), None)

        if found := first(self.derivatives):
            return found
        if not self.derive:
            return _NOT_CARRIED
        derived = [each for each in self._derived if each.gradients == wanted]
        if found := first([each for each in derived if each.upstream == tuple(upstream)]):
            return found
        kinds = [(x.dtype, len(x.shape), 0 in x.shape) if isinstance(x, Described) else type(x) for x in arguments]
        if (key := (*kinds, wanted, tuple(upstream), tuple(savable))) not in self._refusals:
            try:
                derived.insert(0, self.derive(self.kernel.source, arguments, wanted, upstream, savable))
                self._derived.append(derived[0])
            except NoDerivative as error:
                self._refusals[key] = str(error)
        return first(derived) or self._refusals.get(key, "its derivative reads values that were not saved")

    def refusal(self, program: Program, wanted: Sequence[int]) -> str | None:
        return no_gradient(program) or next(filter(None, map(self.refused.get, wanted)), None)

    def warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            message = f"PyTorch computes this program's gradients, which is slower than its kernels would be: {reason}"
            warnings.warn(message, GradientWarning, stacklevel=2)

    def _op(self, program: Program, arguments: Sequence[Any], recipe: Recipe | None) -> ProgramOp:
        kernel, saved, written = self.kernel, recipe.saved if recipe else (), written_by(program)
        schema = schema_of(arguments, len(saving(program, saved).outputs))
        name = f"{self.name}_{digest(repr((schema, written, recipe)).encode())[:8]}"
        if name not in self._ops:
            options: dict[str, Any] = {"backend": kernel.backend, "check_indices": kernel.check_indices, "saved": saved}
            self._ops[name] = op = self.op_type(name, schema, kernel.source, kernel.guards, written, **options)
            if recipe:
                backward = _Backward(f"{name}_backward", self, recipe, arguments, written)
                functional = op.op.on_copies if isinstance(op.op, WritingOp) else op.op
                functional.register_autograd(backward.differentiate, backward.save)
        return self._ops[name]


class _Backward:
    """Its op takes the forward arguments, the saved values, and each result's gradient or None."""

    def __init__(
        self, name: str, owner: Gradients, recipe: Recipe, arguments: Sequence[Any], written: Collection[int]
    ) -> None:
        self.owner, self.recipe, self.count, self.written = owner, recipe, len(arguments), written
        self.op = Op(
            name,
            schema_of(arguments, len(recipe.wanted), len(recipe.saved) + recipe.results),
            self.run_on_own_memory,
            self.run,
        )
        self.op.register_fake(lambda *given: bare([given[at].new_empty(given[at].shape) for at in recipe.wanted]))
        owner.op_type.adopt(self.op)
        self._steps: dict[Hashable, Callable[..., Sequence[Tensor]]] = {}
        self._kernel = functools.cache(lambda source: Kernel(source, owner.kernel.backend, check_indices=False))

    def save(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        outputs, recipe = listed(output), self.recipe
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*outputs[recipe.outputs : len(outputs) - len(self.written)])
        kept = [inputs[at].clone() if at in self.written else inputs[at] for at in recipe.kept]
        ctx.save_for_backward(*kept, *(outputs[at] for at in recipe.places))
        ctx.inputs = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in inputs]

    def differentiate(self, ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(_SECOND)
        recipe, tensors = self.recipe, ctx.saved_tensors
        kept = dict(zip(recipe.kept, tensors, strict=False))
        upstream = *upstream[: recipe.outputs], *upstream[len(upstream) - len(self.written) :]
        if all(d is None for d in upstream):
            return (None,) * self.count
        arguments = [
            kept[at] if at in kept else _unread(*x) if isinstance(x, tuple) else x for at, x in enumerate(ctx.inputs)
        ]
        found = self.op(*arguments, *tensors[len(kept) :], *(d if d is None else d.contiguous() for d in upstream))
        return tuple(map(dict(zip(recipe.wanted, listed(found), strict=True)).get, range(self.count)))

    def run_on_own_memory(self, *given: Any) -> Any:
        """An op's outputs are contiguous and share no memory. Autograd itself asks for neither."""
        taken, found = {x.untyped_storage() for x in given if type(x) in PLAIN_TENSORS}, listed(self.run(*given))
        for at, d in enumerate(found):
            if d.untyped_storage() in taken or d.storage_offset() or not d.is_contiguous():
                found[at] = d.clone(memory_format=torch.contiguous_format)
            taken.add(d.untyped_storage())
        return bare(found)

    def run(self, *given: Any) -> Any:
        arguments = given[: self.count]
        saved = dict(zip(self.recipe.saved, given[self.count :], strict=False))
        results = given[self.count + len(saved) :]
        upstream = {at: d for at, d in enumerate(results) if d is not None and d.is_floating_point()}
        weights = tuple(at for at, x in enumerate(arguments) if quantization_of(x))
        if not (step := self._steps.get(key := (tuple(upstream), weights, *map(_signature, arguments)))):
            with unseen():
                remember(
                    self._steps, key, step := self._step(list(map(described, arguments)), tuple(upstream), weights)
                )
        return bare(step(arguments, saved, upstream))

    def _step(
        self, arguments: Sequence[Any], upstream: tuple[int, ...], weights: Sequence[int]
    ) -> Callable[..., Sequence[Tensor]]:
        owner, recipe = self.owner, self.recipe
        program = verify(owner.syntax, arguments)
        if refusal := owner.refusal(program, recipe.wanted):
            raise InputError(refusal)
        found = owner.part(arguments, recipe.wanted, upstream, recipe.saved, recipe.kept)
        if not isinstance(found, str):
            further = found.derivative.further_arguments(program)
            unpacked = needed_plain(parse(found.source), [*arguments, *further], weights)
            return functools.partial(self._by_kernel, self._kernel(found.source), found.derivative, further, unpacked)
        if not any(0 in x.shape for x in arguments if isinstance(x, Described)):
            owner.warn(found)
        return functools.partial(self._by_pytorch, program)

    def _by_kernel(
        self,
        kernel: Kernel,
        derivative: Derivative,
        further: Sequence[Described],
        unpacked: Collection[int],
        arguments: Sequence[Any],
        saved: dict[str, Tensor],
        upstream: dict[int, Tensor],
    ) -> list[Tensor]:
        device = arguments[self.recipe.wanted[0]].device
        given = [_value_of(x) if at in unpacked else x for at, x in enumerate(arguments)]
        for key, like in zip((*derivative.saved, *derivative.upstream), further, strict=True):
            if isinstance(key, str):
                given.append(saved[key] if key in saved else _unread(like.shape, like.dtype, device))
            else:
                given.append(
                    upstream[key] if key in upstream else torch.zeros(like.shape, dtype=like.dtype, device=device)
                )
        found = kernel.executable(*given).run(given, check=False)
        return [d.to(arguments[at].dtype) for d, at in zip(found, self.recipe.wanted, strict=True)]

    def _by_pytorch(
        self, program: Program, arguments: Sequence[Any], _: Any, upstream: dict[int, Tensor]
    ) -> list[Tensor]:
        # The dispatcher has switched autograd off, if this is called as an op.
        with torch._C._SetExcludeDispatchKeyGuard(_AUTOGRAD, False), torch._C._DisableAutocast():
            return list(gradients(program, list(map(_value_of, arguments)), self.recipe.wanted, upstream)[0])


def _value_of(argument: Any) -> Any:
    return argument.dequantize() if quantization_of(argument) else argument


def _signature(argument: Any) -> Any:
    """None for a tracer's, whose sizes may be symbolic."""
    if not isinstance(argument, Tensor):
        return argument if isinstance(argument, int) else type(argument)
    plain = type(argument) in PLAIN_TENSORS or not is_fake(argument)
    return (argument.dtype, argument.shape, argument.requires_grad, type(argument)) if plain else None


def _tensors(arguments: Sequence[Any]) -> tuple[int, ...]:
    return tuple(at for at, x in enumerate(arguments) if isinstance(x, Described))


def _concrete(argument: Any) -> Any:
    return replace(argument, shape=tuple(map(int, argument.shape))) if isinstance(argument, Described) else argument


def _unread(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """It stands for a tensor of which a program takes only the shape."""
    return torch.empty((), dtype=dtype, device=device).expand(shape)
