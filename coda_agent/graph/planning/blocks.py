"""Gathers jobs into blocks, and decides what each block must leave in memory for the later ones."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from coda_agent.graph.algebra import view
from coda_agent.graph.layout import Layout, inverse
from coda_agent.graph.nodes import (
    CannotRewrite,
    Graph,
    Narrow,
    Node,
    Output,
    Product,
    Reduce,
    Routed,
    View,
    layout_of,
    unviewed,
    walk,
)
from coda_agent.graph.planning.jobs import Job, Ledger, Store, Work, value_of, values_of
from coda_agent.graph.planning.steps import Scope, State, Step, reduction_step

MAX_SIBLINGS = 3  # accumulators in a block, where sharing it is optional: more leave too few registers for a wide tile


@dataclass(frozen=True)
class Block:
    scope: Scope
    jobs: list[Job]

    @cached_property
    def nodes(self) -> list[Node]:
        return list(self.scope.walk(value for job in self.jobs for value in values_of(job)))

    @cached_property
    def products(self) -> list[Product]:
        return self.scope.products(self.nodes)

    @cached_property
    def steps(self) -> list[Step]:
        reductions = (reduction_step(job, self.scope) for job in self.jobs if not isinstance(job, Store))
        return [*map(self.scope.step, self.nodes), *filter(None, reductions)]

    def reads(self, source: Node) -> set[tuple[str, Layout | None]]:
        """How it reads an input: the primitives, each with its view."""
        operands = walk((arg for product in self.products for arg in product.args), _through_routes)
        loads = {(step.call, read.layout) for step in self.steps for read in step.reads if read.source is source}
        return {*loads, *(("gemm", None) for operand in operands if operand is source)}

    def can_write(self, target: Node) -> bool:
        """A store has one stride for rows and one for columns. A tile may read only the part that it overwrites."""
        access = self.scope.access(unviewed(target), layout_of(target))
        strided = access is not None and len(access.rows.runs) <= 1 and len(access.columns.runs) <= 1
        return strided and self.reads(unviewed(target)) <= {("tile", layout_of(target))}


def _through_routes(node: Node) -> tuple[Node, ...]:
    return node.args if isinstance(node, View | Routed) else ()


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    blocks: list[Block]
    kept: Mapping[Node, Store]
    returned: list[Store | None]

    @property
    def cost(self) -> tuple[int, int, int, int]:
        """Multiplications in products, then blocks, then accumulators, then roughly the bytes that epilogues move."""
        products = [product for block in self.blocks for product in block.products]
        flops = sum(left.size * product.columns for product in products for left, _ in product.terms)
        stores = [job for block in self.blocks for job in block.jobs if isinstance(job, Store)]
        loads = [read.source for block in self.blocks for step in block.steps for read in step.reads]
        moved = sum(value_of(store).size * store.dtype.itemsize for store in stores) + sum(2 * n.size for n in loads)
        return flops, len(self.blocks) + len(self.copies), len(products), moved

    @property
    def results(self) -> list[tuple[Output, Store | None]]:
        return [pair for pair in zip(self.graph.outputs, self.returned, strict=True) if not pair[0].into]

    @cached_property
    def in_place(self) -> dict[Store, Node]:
        """The stores that may go straight over an input, since nothing still needs it, each with its target."""
        found: dict[Store, Node] = {}
        for output, store in zip(self.graph.outputs, self.returned, strict=True):
            at = next((at for at, block in enumerate(self.blocks) if store in block.jobs), None)
            layout = layout_of(output.node)
            if output.into and store and at is not None and layout.size == store.node.size and not layout.repeats:
                target = view(output.into, inverse(layout))
                writer, *later = self.blocks[at:]
                if writer.can_write(target) and not any(block.reads(unviewed(target)) for block in later):
                    found.setdefault(store, target)
        return found

    @cached_property
    def copies(self) -> list[tuple[Output, Store | None]]:
        """The other writes. Each is a block of its own, after all the rest."""
        return [
            (output, store)
            for output, store in zip(self.graph.outputs, self.returned, strict=True)
            if output.into
            and not (store and self.in_place.get(store) is view(output.into, inverse(layout_of(output.node))))
        ]

    @cached_property
    def roundings(self) -> dict[Node, torch.dtype]:
        """The values to round as soon as they are computed: those read back from 16 bits, and all that are like them.

        Every use then sees one value. So a softmax sums to one, and like branches on equal inputs cancel exactly.
        """
        forms: dict[Node, int] = {}
        numbers: dict[tuple[object, ...], int] = {}
        for node in self.graph.nodes:
            form = (type(node), getattr(node, "op", ""), *(forms[arg] for arg in node.args))
            forms[node] = forms[node.base] if isinstance(node, View) else numbers.setdefault(form, len(numbers))
        sources = {read.source for block in self.blocks for step in block.steps for read in step.reads}
        read = {node: store.dtype for node, store in self.kept.items() if node in sources and store.dtype.itemsize == 2}
        lossy = {forms.get(node) for node in read} - {None}
        return {node: dtype for node, dtype in self.graph.rounded.items() if forms.get(node) in lossy} | read


def plan(graph: Graph, is_narrow: Narrow, siblings: bool = True, whole_rows: bool = False) -> Plan:
    """With `siblings`, products that have only an operand in common share a block too.

    With `whole_rows`, a row's statistic is used in the block that computes it.
    """
    ledger = Ledger(graph, State(graph.vectors, is_narrow, whole_rows))
    returned = [ledger.returned(output) for output in graph.outputs]
    goals: list[Job] = []
    for store, output in zip(returned, graph.outputs, strict=True):
        goals += ledger.parts(store) if store else ledger.fetch(unviewed(output.node))
    blocks = []
    while works := ledger.pending(goals):
        chosen = _next_block(works, siblings)
        block = Block(chosen[0].scope, [work.job for work in chosen])
        after = ledger.after(block.jobs)
        extra = _left_behind(block, ledger, after, goals)
        blocks.append(Block(block.scope, list(dict.fromkeys(block.jobs + extra))))
        ledger = after.after(extra, keep=True)
    return Plan(graph, blocks, ledger.kept, returned)


def _next_block(works: dict[Job, Work], siblings: bool) -> list[Work]:
    """The jobs that the longest chain waits for, unless waiting would let another job share their product."""

    @functools.cache
    def waiting(job: Job) -> frozenset[Job]:
        users = [work.job for work in works.values() if job in work.needs]
        return frozenset(users).union(*map(waiting, users))

    @functools.cache
    def height(job: Job) -> int:
        return 1 + max(map(height, waiting(job)), default=0)

    def rank(group: list[Work]) -> tuple[bool, int, bool]:
        products = {product for work in group for product in work.products}
        later = frozenset(work.job for work in group).union(*(waiting(work.job) for work in group))
        too_early = any(products.intersection(work.products) for job, work in works.items() if job not in later)
        return not too_early, max(height(work.job) for work in group), bool(products)

    ready = [work for work in works.values() if not work.needs]
    if not ready:
        raise CannotRewrite("the rewriter finds no order for the reference's operations")
    return max((_gathered(seed, ready, siblings) for seed in ready), key=rank)


def _gathered(seed: Work, ready: list[Work], siblings: bool) -> list[Work]:
    group, frame = {seed.job: seed}, seed.scope.frame

    def tiles(work: Work) -> set[Node]:
        return {node for node in work.scope.walk(values_of(work.job)) if node.size == frame.rows * frame.width}

    def is_a_burden(work: Work) -> bool:
        """Beside a product, registers are too scarce to fold the columns of a tile that nothing else there needs."""
        down_columns = isinstance(work.job, Reduce) and work.job.spread.pattern == (False, True)
        return bool(seed.products) and down_columns and all(map(tiles(work).isdisjoint, map(tiles, group.values())))

    def joins(work: Work) -> bool:
        if not work.products:
            fits = (work.scope.frame.rows, work.scope.frame.width) == (frame.rows, frame.width)
            return fits and not is_a_burden(work)
        products = {product for member in group.values() for product in member.products}
        lefts = {left for product in products for left, _ in product.terms}
        sibling = any(left in lefts for product in work.products for left, _ in product.terms)
        sibling &= siblings and len(products.union(work.products)) <= MAX_SIBLINGS
        return work.scope.frame == frame and (sibling or bool(products.intersection(work.products)))

    while found := next((work for work in ready if work.job not in group and joins(work)), None):
        group[found.job] = found
    return sorted((work for work in ready if work.job in group), key=lambda work: not work.products)


def _left_behind(block: Block, before: Ledger, after: Ledger, goals: Sequence[Job]) -> list[Job]:
    """Further jobs for this block, so that no later one computes its products again."""
    products = set(block.products)

    def is_ours(node: Node) -> bool:
        work = None if isinstance(node, View) else before.work(before.intermediate(node), block.scope)
        return bool(work and not work.needs and products.issuperset(work.products))

    def frontier_of(work: Work) -> list[Node]:
        nodes = walk(values_of(work.job), lambda node: () if is_ours(node) else work.scope.step(node).args)
        return [node for node in nodes if is_ours(node) and products.intersection(work.scope.products([node]))]

    later = [work for work in after.pending(goals).values() if products.intersection(work.products)]
    frontier = list(dict.fromkeys(node for work in later for node in frontier_of(work)))
    statistics = [job for node in frontier if node in after.state.vectors for job in after.fetch(node)]
    tiles = [node for node in frontier if node not in after.state.vectors]
    return [*statistics, *_cheapest(tiles, block.scope, after)]


def _cheapest(frontier: list[Node], scope: Scope, ledger: Ledger) -> list[Store]:
    """Stores of the frontier itself, or of one earlier value from which a later block can compute all of it."""

    def suffices(stored: Node) -> bool:
        known = ledger.state.finished | {stored}
        nodes = walk(frontier, lambda node: () if node in known else scope.step(node).args)
        return not any(scope.step(node).call == "accumulator" for node in nodes if node not in known)

    earlier = [node for node in scope.walk(frontier) if not isinstance(node, View) and suffices(node)]
    options = [list(map(ledger.intermediate, nodes)) for nodes in (frontier, *([node] for node in reversed(earlier)))]
    return min(options, key=lambda stores: sum(store.node.size * store.dtype.itemsize for store in stores))
