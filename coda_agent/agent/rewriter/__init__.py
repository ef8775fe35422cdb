"""The rewriter for a task: traces its reference, and has `coda_agent.graph` make programs of that."""

import ast
from collections.abc import Iterable, Sequence
from contextlib import suppress

import sympy

from coda_agent.agent.rewriter.freedom import Freedom, freedoms, narrower
from coda_agent.agent.rewriter.routing import routings
from coda_agent.agent.rewriter.tracing import Trace, Traced, traced
from coda_agent.errors import InputError, ProgramError
from coda_agent.graph.nodes import CannotRewrite, interning
from coda_agent.graph.search import programs
from coda_agent.graph.tracing.tracer import TRACING, trace
from coda_agent.primitives import Argument, meaning, parse, verify
from coda_agent.primitives.comparison import check_algebra
from coda_agent.tasks import Sizes, Task, derive_shape, draw, exact, meta_arguments, widen
from coda_agent.tasks.shapes import small_shape
from coda_agent.tasks.sizes import SizeError

__all__ = ["CannotRewrite", "candidates"]


class _Untraceable(CannotRewrite):
    """The reference itself raised, which says less than any other refusal."""


def candidates(task: Task) -> list[str]:
    """Programs for the task, the most promising first. Raises CannotRewrite, naming what stands in the way."""
    refusals: list[CannotRewrite] = []
    for way in routings(task):
        try:
            sources = _searched(task, way.small, way.routing.trace)
            if _is_right(task, sources[0], small_shape(task)):
                return sources
            refusals.append(way.refusal)
        except CannotRewrite as error:
            refusals.append(error)
    try:
        return _searched(task, task, trace)
    except CannotRewrite as error:
        # Traced without its routing, a reference that has one fails for that reason alone.
        raise _most_telling(refusals or [error]) from None


def _searched(task: Task, near: Task, tracer: Trace) -> list[str]:
    """`near` is the task with the shapes near which to trace."""
    examples = [meta_arguments(task, sizes) for sizes in task.shapes]
    refusals: list[CannotRewrite] = []

    def attempt(freedom: Freedom) -> list[str]:
        try:
            with TRACING, interning():
                return _programs(task, freedom, traced(near, freedom, tracer), examples)
        except (InputError, SizeError) as error:
            refusals.append(_Untraceable(f"the rewriter cannot trace the reference: {error}"))
        except CannotRewrite as error:
            refusals.append(error)
        except RecursionError:
            raise CannotRewrite("the rewriter cannot follow so long a chain of operations") from None
        return []

    def length(sources: list[str]) -> tuple[int, int]:
        blocks = (node for node in ast.walk(ast.parse(sources[0])) if isinstance(node, ast.With))
        return verify(parse(sources[0]), examples[0]).passes, sum(len(block.body) for block in blocks)

    found = list(filter(None, map(attempt, freedoms(near))))
    with suppress(InputError):  # no shape can be derived
        if sources := min(found, key=length) if found else attempt(narrower(near)):
            return sources
    raise _most_telling(refusals)


def _programs(task: Task, freedom: Freedom, found: Traced, examples: Sequence[Sequence[Argument]]) -> list[str]:
    """An assumption that the evaluator's shapes break is dropped, if a trial shows the program right without it."""
    assumed, trials = found.variables.assumed, []
    shapes = list(filter(None, (derive_shape(task, kind) for kind in ("small", "one_row", "ragged") if assumed)))
    named = {str(name) for each in assumed for name in each.free_symbols}
    timed = [
        {**small, **{name: n for name, n in each.items() if name in named}}
        for each in task.shapes
        for small in shapes[:1]
    ]
    for shape in (*shapes, *timed):
        sizes = task.bind(shape)
        for values in sympy.solve([formula - sizes[name] for name, formula in freedom.sizes.items()], dict=True)[:1]:
            trials += [(shape, each, assumed[each]) for each in assumed if each.xreplace(values) is sympy.false]
    for _, condition, _ in trials:
        assumed.pop(condition, None)
    sources = programs(found.graph, found.variables, found.arguments, examples)
    for shape, _, reason in trials:
        if not _is_right(task, sources[0], shape):
            raise CannotRewrite(reason)
    return sources


def _most_telling(refusals: Iterable[CannotRewrite]) -> CannotRewrite:
    return min(refusals, key=lambda refusal: isinstance(refusal, _Untraceable))


def _is_right(task: Task, source: str, shape: Sizes) -> bool:
    """On one draw of inputs, in fp64."""
    arguments = draw(task, shape, vary_scalars=True)
    try:
        found = meaning(verify(parse(source), arguments), widen(task, arguments))
    except (ProgramError, IndexError):
        return False
    pairs = zip(found, exact(task, arguments), strict=True)
    return all(ours.shape == theirs.shape and not check_algebra(ours, theirs).report for ours, theirs in pairs)
