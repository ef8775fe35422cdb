"""Applies the rules, prints the combinations that give the cheapest plans, and ranks those by their estimates."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from statistics import geometric_mean
from typing import Any

import torch

from coda_agent.compiler.estimate import Estimate
from coda_agent.errors import GuardError, InputError, ProgramError
from coda_agent.graph.algebra import rewrite
from coda_agent.graph.nodes import CannotRewrite, Graph, Mixture, Narrow, Node
from coda_agent.graph.planning.blocks import Plan, plan
from coda_agent.graph.printing.numbers import Numbers
from coda_agent.graph.printing.printer import program
from coda_agent.graph.printing.spelling import hides_a_primitive
from coda_agent.graph.rules.table import RULES, Rule
from coda_agent.graph.tracing.variables import Variables
from coda_agent.primitives import Argument, parse, verify
from coda_agent.primitives.ir import Described, quantization_of
from coda_agent.primitives.lanes import MAX_SPAN

CHANGES_WITH_THE_SIZES = (
    "the rewriter's program changes with the sizes: "
    "list those that the reference relies on under `fixed` or `multiple_of`"
)
_COUNT_CHANGES = (
    "the reference has a loop or a `split` whose count depends on {sizes}, which the task leaves free. "
    "The rewriter reads groups that are made by a reshape, as in `z.unflatten(-1, (-1, width))`, after `F.pad` if the "
    "last group is short. If the count never changes, list {sizes} under `fixed`"
)

SHORTLIST = 4  # the recipes that are printed and estimated, once counting has ranked them all
MARGIN = 0.03  # a smaller gain does not overturn that ranking; programs that are alike share most of their error

_OPTIONAL = frozenset(rule for rule in RULES if rule.optional)
_MOVE_ROUNDING = frozenset(rule for rule in RULES if rule.moves_rounding)


@dataclass(frozen=True)
class Recipe:
    skipped: frozenset[Rule] = frozenset()
    siblings: bool = True  # products that have only an operand in common share a block
    groups: bool = True  # heads and groups are dealt with on chip
    rounding: bool = True  # what the reference holds in 16 bits is stored in 16 bits
    whole_rows: bool = False  # a row's statistic is used in the block that computes it


class _Plans:
    """Of one graph. Recipes that begin with the same rules share that work, and each is planned once."""

    def __init__(self, graph: Graph, is_narrow: Narrow) -> None:
        self.graph = graph
        self.is_narrow: dict[bool, Narrow] = {True: is_narrow, False: lambda width, whole_row: width == 2}
        self.rewritten, self.of = functools.cache(self._rewritten), functools.cache(self._of)

    def _rewritten(self, rules: tuple[Rule, ...], groups: bool) -> Graph:
        return rules[-1].apply(self.rewritten(rules[:-1], groups), self.is_narrow[groups]) if rules else self.graph

    def _of(self, recipe: Recipe) -> Plan:
        if not recipe.siblings:
            shared = self.of(replace(recipe, siblings=True))
            if all(len(block.products) < 2 for block in shared.blocks):
                return shared
        graph = self.rewritten(tuple(rule for rule in RULES if rule not in recipe.skipped), recipe.groups)
        graph = graph if recipe.rounding else replace(rewrite(graph, _unrounded), rounded={})
        return plan(graph, self.is_narrow[recipe.groups], recipe.siblings, recipe.whole_rows)

    def ranked(self) -> list[Recipe]:
        """A recipe for each graph that the rules can make: the fewest products, blocks and bytes first."""
        variants: list[tuple[Rule, ...]] = [()]
        for rule in RULES:
            earlier, variants = variants, []
            for rules in earlier:
                before, after = self.rewritten(rules, True), self.rewritten((*rules, rule), True)
                if rule.optional:
                    variants.append(rules)
                if not rule.optional or after.outputs != before.outputs:
                    variants.append((*rules, rule))
        costs = {}
        for recipe in (Recipe(frozenset(RULES).difference(rules)) for rules in variants):
            with suppress(CannotRewrite):
                costs[recipe] = cost = self.of(recipe).cost
                # Whole rows constrain a block's tiles, so they must save a product, a block or bytes.
                if cost[1] > 1 and self.of(whole := replace(recipe, whole_rows=True)).cost < cost:
                    costs[whole] = self.of(whole).cost
        return sorted(costs, key=lambda recipe: (costs[recipe][:2], recipe.whole_rows, costs[recipe]))


def _unrounded(node: Node) -> Node | None:
    if isinstance(node, Mixture):
        return Mixture(node.size, node.args, node.batch, node.rows, node.columns, torch.float32)
    return None


def programs(
    graph: Graph, variables: Variables, arguments: Mapping[str, Any], examples: Sequence[Sequence[Argument]]
) -> list[str]:
    """The fastest recipe with and without optional sharing of blocks; the simplest; and a more cautious one.

    `arguments` are those that were traced. The verifier accepts each program for them, and for all the `examples`.
    """
    failures: list[CannotRewrite] = []
    described = {
        name: Described(x.dtype, variables.shape(x.shape), quantization_of(example))
        if isinstance(x, torch.Tensor)
        else variables.known(x)
        for (name, x), example in zip(arguments.items(), examples[0], strict=True)
    }

    def is_narrow(width: int, whole_row: bool) -> bool:
        return width <= MAX_SPAN and not (whole_row and variables.formula_of(width).free_symbols)

    plans = _Plans(graph, is_narrow)

    @functools.cache
    def text(found: Plan) -> str:
        return _verified(found, variables, described, examples)

    def printed(recipes: Iterable[Recipe]) -> Iterator[tuple[Recipe, str]]:
        for recipe in recipes:
            try:
                yield recipe, text(plans.of(recipe))
            except CannotRewrite as error:
                failures.append(error)

    @functools.cache
    def time(source: str) -> float:
        try:
            return geometric_mean(Estimate.uncompiled(verify(parse(source), some), some).us() or 1 for some in examples)
        except InputError:  # it stores into a view that no kernel can write
            return math.inf

    def fastest(sources: Sequence[str]) -> str:
        if len(sources) == 1:
            return sources[0]
        return next(source for source in sources if time(source) <= (1 + MARGIN) * min(map(time, sources)))

    ranked = plans.ranked()
    fallback = Recipe(_OPTIONAL, groups=False)
    found = list(islice(printed(ranked), SHORTLIST))
    found = found or list(islice(printed([*(replace(recipe, groups=False) for recipe in ranked[:1]), fallback]), 1))
    if not found:
        raise failures[0]
    recipes = {source: recipe for recipe, source in reversed(found)}
    best = fastest(list(dict.fromkeys(source for _, source in found)))
    plain = next((other for other in ranked if other.skipped >= _MOVE_ROUNDING), fallback)
    cautious = (source for _, source in printed([plain, replace(plain, rounding=False)]) if source != best)
    apart = (source for _, source in printed([replace(recipes[best], siblings=False)]))
    sources = list(dict.fromkeys([best, *apart]))
    return list(dict.fromkeys([fastest(sources), *sources, found[0][1], *islice(cautious, 1)]))


def _verified(
    plan: Plan, variables: Variables, arguments: Mapping[str, Any], examples: Sequence[Sequence[Argument]]
) -> str:
    def printed(names: dict[str, str]) -> str:
        return program(plan, names, Numbers(variables, {names[name]: value for name, value in arguments.items()}))

    source = printed({name: name for name in arguments})
    if hidden := {name for name in arguments if hides_a_primitive(name, source)}:
        source = printed({name: f"{name}_" if name in hidden else name for name in arguments})
    try:
        syntax = parse(source)
        *_, traced = [verify(syntax, some) for some in (*examples, list(map(_plain, arguments.values())))]
    except GuardError as error:
        counts = variables.counts.intersection(variables.conditions)
        if sizes := sorted({f"`{size}`" for count in counts for size in count.free_symbols}):
            raise CannotRewrite(_COUNT_CHANGES.format(sizes=" and ".join(sizes))) from error
        raise CannotRewrite(f"{CHANGES_WITH_THE_SIZES}. As traced, {error.cause}") from error
    except ProgramError as error:
        cause = f"{error.cause}. {error.hint}" if error.hint else error.cause
        raise CannotRewrite(f"the rewriter's program is outside the language: {cause}") from error
    if [output.shape for output in traced.outputs] != [output.shape for output, _ in plan.results]:
        raise CannotRewrite("the rewriter cannot give an output the reference's shape")
    return source


def _plain(argument: Any) -> Any:
    """Without its formulas, which would slow the verifier."""
    return replace(argument, shape=tuple(map(int, argument.shape))) if isinstance(argument, Described) else argument
