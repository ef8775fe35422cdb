"""What the back end would do with a model, and why."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from torch import fx

from coda_agent.graph.backend import rival
from coda_agent.graph.backend.capture import capture
from coda_agent.graph.backend.deciding import Decider
from coda_agent.graph.backend.dropout import DROPOUT
from coda_agent.graph.backend.inductor import Pass
from coda_agent.graph.backend.options import Options
from coda_agent.graph.backend.origins import listed, modules_of
from coda_agent.graph.regions import Place, Region, programs
from coda_agent.graph.regions.kinds import CASTS, name_of
from coda_agent.graph.regions.remembering import outside_any_trace

WIDTH, MOST_OPERATORS = 100, 8
_SEEDS = ("inductor_seeds", "inductor_lookup_seed")  # no part of the model as its author wrote it


@dataclass(frozen=True)
class Explained:
    """A region, with all its occurrences at one set of sizes in one pass."""

    region: Region
    pass_name: Pass
    count: int
    sizes: Mapping[str, int]  # of the region's variables
    modules: tuple[str, ...]  # the names of those that its operators come from
    operators: tuple[str, ...]
    source: str | None  # its program, if it is fused
    reason: str | None  # or else why it is not
    estimated_us: float  # for one occurrence on an H200, under that program, or else the rewriter's
    unfused_us: float  # likewise, under Inductor and cuBLAS

    @property
    def arguments(self) -> tuple[Any, ...]:
        """As the region takes them, with each tensor on the meta device."""
        return tuple(self.region.examples(self.sizes))


@dataclass(frozen=True)
class LeftOut:
    """The operators of one kind that are in no region, for one reason, in one pass."""

    operator: str
    pass_name: Pass
    count: int
    modules: tuple[str, ...]
    reason: str
    estimated_us: float  # for them all


@dataclass(frozen=True, repr=False)
class Explanation:
    regions: tuple[Explained, ...]
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...]  # the graph breaks, and what compiling would warn of

    def __repr__(self) -> str:
        fused = [each for each in self.regions if each.source]
        lines = [f"Regions fused: {sum(each.count for each in fused)} of {sum(each.count for each in self.regions)}."]
        lines[0] += " Times are estimates for an H200."
        for pass_name in get_args(Pass):
            if items := [*self._regions_in(pass_name), *self._left_out_of(pass_name)]:
                lines += ["", f"In the {pass_name} pass:", *items]
        return "\n".join([*lines, *[""] * bool(self.notes), *(_item("note", note) for note in self.notes)])

    def _regions_in(self, pass_name: Pass) -> Iterator[str]:
        for each in (each for each in self.regions if each.pass_name == pass_name):
            sizes = "".join(f", {name} = {size}" for name, size in each.sizes.items())
            what = f"{each.count} x {listed(each.modules)}{sizes}: {_few(each.operators)}."
            times = f"{each.estimated_us:.1f} us fused, {each.unfused_us:.1f} us unfused."
            yield (
                _item("fused", f"{what} {times}")
                if each.source
                else _item("unfused", f"{what} Left since {each.reason}.")
            )

    def _left_out_of(self, pass_name: Pass) -> Iterator[str]:
        by_reason: dict[str, list[LeftOut]] = defaultdict(list)
        for each in sorted(self.left_out, key=lambda each: -each.estimated_us):
            by_reason[each.reason] += [each] * (each.pass_name == pass_name)
        for reason, some in by_reason.items():
            if some:
                what = _few([f"{each.count} x {each.operator}" for each in some])
                where, us = listed(name for each in some for name in each.modules), sum(x.estimated_us for x in some)
                yield _item("unfused", f"{what}, in {where}: {reason}. {us:.1f} us.")


def _item(label: str, text: str) -> str:
    return textwrap.fill(text, WIDTH, initial_indent=f"  {label:9}", subsequent_indent=" " * 11, break_on_hyphens=False)


def _few(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_OPERATORS]) + " and more" * (len(names) > MOST_OPERATORS)


def explain(
    model: Callable[..., Any], inputs: Sequence[Any], keywords: Mapping[str, Any], options: Mapping[str, Any] | None
) -> Explanation:
    given = Options.read(options)
    captured = capture(model, inputs, keywords, given.settings)
    decider = Decider(given.library, runs_kernels=captured.is_real)
    places: dict[Hashable, list[tuple[Pass, Place]]] = defaultdict(list)
    nodes: dict[tuple[str, Pass, str], list[tuple[fx.Node, float]]] = defaultdict(list)
    for (pass_name, graph), calls in Counter(captured.graphs).items():
        found = decider.cut(graph)
        for place in found.places:
            places[pass_name, place.region.key, *place.sizes.values()] += [(pass_name, place)] * calls
        with outside_any_trace():
            times = rival.estimates(found.left_out)
        for node, reason in found.left_out.items():
            if name_of(node) not in _SEEDS and not _is_a_program(node):
                nodes[name_of(node), pass_name, reason] += [(node, times.get(node, 0.0))] * calls
    regions = tuple(_explained(some[0][0], [place for _, place in some], decider) for some in places.values())
    left_out = tuple(
        LeftOut(name, pass_name, len(some), modules_of(node for node, _ in some), reason, sum(us for _, us in some))
        for (name, pass_name, reason), some in nodes.items()
    )
    breaks = [f"No region crosses the graph break at {place}" for place in captured.breaks]
    return Explanation(regions, left_out, (*breaks, *decider.warnings))


def _is_a_program(node: fx.Node) -> bool:
    """One of ours that the model calls itself, as its chunked loss does. It is fused already."""
    return getattr(node.target, "namespace", "") == "coda_agent" and node.target is not DROPOUT


def _explained(pass_name: Pass, places: Sequence[Place], decider: Decider) -> Explained:
    place, region = places[0], places[0].region
    decision = decider.decide(place)
    with outside_any_trace():
        fused_us = rival.program_us(decision.source or programs(region)[0], region.examples(place.sizes))
        unfused_us = sum(rival.estimates(place.nodes).values())
    return Explained(
        region=region,
        pass_name=pass_name,
        count=len(places),
        sizes=place.sizes,
        modules=modules_of(node for each in places for node in each.nodes),
        operators=tuple(name for name in dict.fromkeys(map(name_of, place.nodes)) if name not in (*CASTS, "getitem")),
        source=decision.source,
        reason=decision.reason,
        estimated_us=fused_us,
        unfused_us=unfused_us,
    )
