"""A program's backward pass, as a program. Autograd differentiates its meaning, and the rewriter does the rest."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

import torch

from coda_agent.compiler.runtime.derivative import Derivative, NoDerivative
from coda_agent.graph.derivatives.checking import check
from coda_agent.graph.derivatives.rewriting import candidates, parameters
from coda_agent.graph.derivatives.sizes import Freedom, freedoms, with_names
from coda_agent.graph.nodes import CannotRewrite
from coda_agent.graph.regions.remembering import remembered
from coda_agent.primitives import Program, Syntax, ir, parse, verify
from coda_agent.primitives.ir import Described, Tile
from coda_agent.primitives.mainloops import RoutedProduct

__all__ = ["derive", "tables"]


def derive(
    source: str,
    arguments: Sequence[Any],
    wanted: Sequence[int],
    upstream: Sequence[int],
    savable: Collection[str],
    values: Mapping[str, int] | None = None,
    other_dtypes: Sequence[Sequence[Any]] = (),
) -> Derivative:
    """A checked derivative that holds for these described arguments, and for as many others as it can.

    With `values`, the arguments' sizes are formulas in those names. Its guards allow those of the `other_dtypes` in
    which it is right too. Raises NoDerivative.
    """
    request = Derivative(tuple(wanted), tuple(savable), tuple(upstream), "", "")
    arguments = [0.5 if isinstance(x, float) else x for x in arguments]  # a derivative holds for any float
    general, values = with_names(arguments) if values is None else (arguments, values)
    formulas = Freedom(tuple(general), {}).formulas

    def work() -> Any:
        with torch.autograd.set_detect_anomaly(False):  # it holds for all threads, and reads values that a trace lacks
            job = _thread(os.getpid()).submit(_derived, parse(source), general, values, request, other_dtypes)
            found = job.result()
        return found if isinstance(found, str) else asdict(found)

    if isinstance(fields := remembered("derivatives", (source, formulas, values, request, other_dtypes), work), str):
        raise NoDerivative(fields)
    return replace(request, saved=tuple(fields["saved"]), source=fields["source"], guards=fields["guards"])


@functools.cache
def _thread(process: int) -> ThreadPoolExecutor:
    """A caller may be inside an op, or under checkpointing's hooks. In another thread, autograd is as it starts.

    The thread must last: with no GPU, PyTorch 2.11 keeps a pointer into the first one that makes a fake tensor.
    """
    return ThreadPoolExecutor(1, "coda-derivatives")


def tables(program: Program, at_positions: bool = False) -> set[int]:
    """The arguments that `table` reads, or only those for which it is given positions."""
    loads = (node for block in program.blocks for node in ir.walk(block.results) if node.op is ir.LOAD)
    read = (node for node in loads if isinstance(node.type, Tile) and node.type.by_row and node.type.repeats)
    arguments = (node.attribute.buffer.argument for node in read if node.operands or not at_positions)
    return {argument for argument in arguments if argument is not None}


def _derived(
    syntax: Syntax,
    arguments: Sequence[Any],
    values: Mapping[str, int],
    request: Derivative,
    other_dtypes: Sequence[Sequence[Any]],
) -> Derivative | str:
    """Or else why there is none."""
    example = Freedom(tuple(arguments), {}).at(values)
    program, names = verify(syntax, example), parameters(syntax)
    dtypes = [x.dtype if isinstance(x, Described) else None for x in example]
    if any(0 in x.shape for x in example if isinstance(x, Described)):
        return "a tensor is empty"
    if any(isinstance(block.mainloop, RoutedProduct) for block in program.blocks):
        return "the language has no product for the gradients of experts"
    if scattered := tables(program, at_positions=True).intersection(request.gradients):
        return f"`{names[min(scattered)]}` is read at positions, and the language has no scatter for its gradient"
    reasons = []
    for freedom in freedoms(syntax, arguments, values):
        try:
            for found in candidates(syntax, freedom, example, request):
                if not (reason := check(syntax, found, freedom, dtypes)):
                    others = [some for some in other_dtypes if not check(syntax, found, freedom, some)]
                    return replace(found, guards=freedom.guards(names, [dtypes, *others]))
                reasons.append(f"the rewriter's program failed its check: {reason}")
        except CannotRewrite as error:
            reasons.append(str(error))
        except RecursionError:
            return "the rewriter cannot follow so long a chain of operations"
        except Exception as error:  # a fault of ours must not end a training run, since PyTorch can take over
            reasons.append(f"the rewriter failed with {type(error).__name__}: {error}")
    return reasons[0]
