"""Which of a block's reductions share their work, as a logsumexp and an expectation share their exponentials."""

from collections.abc import Iterator, Sequence

from coda_agent.compiler.device.statistics import TRAITS, traits_of
from coda_agent.primitives.ir import Reduction

# Reductions over the same runs of one value, each with the one whose fields give its result. That may be itself.
Family = dict[Reduction, Reduction]


def families(reductions: Sequence[Reduction]) -> list[Family]:
    related: dict[object, list[Reduction]] = {}
    for reduction in reductions:
        related.setdefault((reduction.value, reduction.axis, reduction.span), []).append(reduction)
    return [{member: _server(member, members) for member in members} for members in related.values()]


def computed(family: Family) -> list[Reduction]:
    """Those whose fields a kernel works out."""
    return list(dict.fromkeys(family.values()))


def instructions(reductions: Sequence[Reduction]) -> Iterator[tuple[Reduction, float, float]]:
    """Each that is computed, with its ALU and special-function instructions for an element.

    Where two begin with the same fields, as two expectations do, Triton computes those once.
    """
    for family in families(reductions):
        known: set[str] = set()
        for reduction in computed(family):
            traits = traits_of(reduction.statistic)
            common = [] if reduction.statistic.options else [TRAITS[name] for name in known.intersection(traits.serves)]
            alu, sfu = max(((other.alu, other.sfu) for other in common), default=(0, 0))
            known.update(traits.serves)
            yield reduction, traits.alu - alu, traits.sfu - sfu


def _server(reduction: Reduction, members: Sequence[Reduction]) -> Reduction:
    statistic = reduction.statistic
    able = [
        other
        for other in members
        if other is reduction
        or (statistic.name in TRAITS[other.statistic.name].serves and statistic.options == other.statistic.options)
    ]
    return max(able, key=lambda other: traits_of(other.statistic).words)
