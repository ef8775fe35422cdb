"""Runs the programs in `programs/`, directly or as `torch.library` ops."""

import ast
import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import resources
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from coda_agent.compiler import Kernel, Target
from coda_agent.compiler.runtime.ops import Op, bare
from coda_agent.compiler.runtime.tuning import compile_ahead
from coda_agent.compiler.toolchain.binaries import start_workers
from coda_agent.errors import CodaError, InputError, ProgramError
from coda_agent.primitives import parse, verify
from coda_agent.primitives.lanes import padded

Launch = Callable[..., Any]
_REHEARSED: set[tuple[object, ...]] = set()


@functools.cache
def kernel(*names: str, returns: str = "", **functions: str) -> Kernel:
    """The program that these files make together, with further names for some of their `functions`.

    `returns` chooses among its outputs. The compiler drops whatever only the others need.
    """
    folder = resources.files(__package__) / "programs"
    source = "\n\n".join((folder / f"{name}.py").read_text() for name in ("shared", *names))
    if returns:
        source = f"{source.rpartition('return ')[0]}return {returns}\n"
    return Kernel(source + "".join(f"{name} = {function}\n" for name, function in functions.items()))


def launch(program: Kernel, *arguments: Tensor | float | None) -> Any:
    """Run without waiting for the GPU. A missing tensor is passed as zero."""
    given = [0.0 if argument is None else argument for argument in arguments]
    try:
        executable = program.executable(*given)
    except ProgramError as error:
        raise InputError(f"the tensors given to coda_agent.nn do not fit together: {error.cause}") from error
    return bare(executable.run(given, check=False))


def rehearse(work: Callable[..., object], device: torch.device, *arguments: Any) -> None:
    """Has the workers compile side by side all that `work(launch, *arguments)` will launch.

    It runs once for each class of sizes, on the meta device.
    """
    if device.type != "cuda" or (key := (work, device, _classes(arguments))) in _REHEARSED:
        return
    _REHEARSED.add(key)
    start_workers()
    seen, target = set[str](), Target.of(device)

    def planned(program: Kernel, *arguments: Tensor | float | None) -> Any:
        given = [0.0 if argument is None else argument for argument in arguments]
        verified = verify(parse(program.source), given)
        if (call := program.source + _classes(given)) not in seen:
            seen.add(call)
            compile_ahead(verified, given, target)
        return bare([torch.empty(view.shape, dtype=view.dtype, device="meta") for view in verified.outputs])

    with suppress(CodaError):  # the real run reports it
        work(planned, *tree_map_only(Tensor, functools.partial(torch.empty_like, device="meta"), arguments))


def _classes(arguments: Sequence[Any]) -> str:
    """A schedule may change a float at every step. Only 0 and 1 can choose another program."""

    def class_of(x: Any) -> Any:
        if isinstance(x, Tensor):
            return x.dtype, *map(padded, x.shape)
        return float if isinstance(x, float) and x not in (0, 1) else x

    return str([*map(class_of, tree_leaves(arguments))])


def program_op(name: str, empty_outputs: Callable[[Any], list[Tensor]]) -> Op:
    """The program of this name, as an op. Its `eps` is a number, and a bias may be None."""
    program = kernel(name)
    main: Any = ast.parse(program.source).body[-1]
    names, returned = [parameter.arg for parameter in main.args.args], main.body[-1].value
    parameters = [f"{'float' if p == 'eps' else 'Tensor?' if p.endswith('bias') else 'Tensor'} {p}" for p in names]
    results = ["Tensor"] * (len(returned.elts) if isinstance(returned, ast.Tuple) else 1)
    schema = f"({', '.join(parameters)}) -> ({', '.join(results)})"
    op = Op(f"coda_agent::{name}", schema, functools.partial(launch, program))
    op.register_fake(lambda *given: bare(empty_outputs(SimpleNamespace(**dict(zip(names, given, strict=True))))))
    return op


def product_dtype(operand: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply this operand."""
    device = "cuda" if operand.is_cuda else operand.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device) and operand.dtype != torch.float64
    return torch.get_autocast_dtype(device) if autocast else operand.dtype
