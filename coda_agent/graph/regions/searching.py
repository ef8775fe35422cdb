"""The rewriter's programs for a region."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import sympy

from coda_agent.errors import MachineError, one_line
from coda_agent.graph import search
from coda_agent.graph.nodes import CannotRewrite, interning
from coda_agent.graph.regions.region import Region
from coda_agent.graph.regions.remembering import remembered
from coda_agent.graph.tracing.branches import on_every_side
from coda_agent.graph.tracing.tracer import TRACING, trace
from coda_agent.graph.tracing.variables import Variables
from coda_agent.primitives.sizes import named
from coda_agent.primitives.tracing import symbolic_kernels

_LEAST_PRIME = 11
_FAILURES: ContextVar[list[str] | None] = ContextVar("failures", default=None)


def programs(region: Region) -> list[str]:
    """The most promising first. Raises CannotRewrite, naming what stands in the way."""

    def work() -> list[str] | str:
        try:
            return _searched(region)
        except CannotRewrite as error:
            return str(error)

    with refusing():  # an error that is no refusal is not remembered
        found = remembered("regions", region.key, work)
    if isinstance(found, str):
        raise CannotRewrite(found)
    return list(found)


@contextmanager
def refusing() -> Iterator[None]:
    """Whatever goes wrong with one region is a reason to leave some of it out, and no reason to fail."""
    try:
        yield
    except (CannotRewrite, MachineError):
        raise
    except Exception as error:
        if (failures := _FAILURES.get()) is not None:
            failures.append(one_line(error))
        raise CannotRewrite(f"the rewriter failed on it ({one_line(error)})") from error


@contextmanager
def noting_failures() -> Iterator[list[str]]:
    """Gives a list, to which `refusing` adds each error that is a bug of ours."""
    token = _FAILURES.set(failures := list[str]())
    try:
        yield failures
    finally:
        _FAILURES.reset(token)


def _searched(region: Region) -> list[str]:
    counts = {argument.name: 1024 for argument in region.arguments if argument.dtype is int}
    primes = _primes(region, region.sizes | counts)
    variables = Variables(primes, scope={})

    def argument(at: int, value: Any) -> Any:
        if value.dtype is float:
            return variables.scalar(value.name, 0.375 + 2**-12 * (at + 1))
        if value.dtype is int:
            return variables.size(named(value.name, primes[value.name]))
        shape = [size if isinstance(size, int) else named(size.name, primes[size.name]) for size in value.shape]
        return variables.empty(shape, value.dtype)

    with TRACING, interning():
        with symbolic_kernels():
            arguments = {value.name: argument(at, value) for at, value in enumerate(region.arguments)}
            graph = on_every_side(lambda: trace(region, arguments, variables), variables)
        return search.programs(graph, variables, arguments, [region.examples()])


def _primes(region: Region, sizes: dict[str, int]) -> dict[str, int]:
    """A prime near each size, which divides none of the region's own numbers."""
    widths = [size for value in region.arguments for size in value.shape or () if isinstance(size, int)]
    literals = [item for node in region.graph.nodes for item in node.args if isinstance(item, int) and item]
    taken, primes = math.prod({*widths, *literals}), {}
    for name, size in sizes.items():
        primes[name] = next(n for n in itertools.count(max(size, _LEAST_PRIME)) if taken % n and sympy.isprime(n))
        taken *= primes[name]
    return primes
