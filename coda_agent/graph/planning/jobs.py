"""The results that must reach memory, the block that suits each, and what each has to wait for."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch

from coda_agent.graph.nodes import (
    CannotRewrite,
    Concat,
    Graph,
    Input,
    Iota,
    Mixture,
    Node,
    Output,
    Product,
    Reduce,
    Statistic,
    Top,
    View,
    is_broadcast,
    reductions_in,
    rows_of,
    unviewed,
    walk,
)
from coda_agent.graph.planning.steps import Frame, Scope, State, Step, frame_of, reduction_step


@dataclass(frozen=True)
class Store:
    """Writes a node to memory, or with `part`, that part of a concatenation."""

    node: Node
    dtype: torch.dtype
    part: int | None = None

    @property
    def whole(self) -> Concat | None:
        return self.node if isinstance(self.node, Concat) and self.part is not None else None


Job = Store | Statistic


def value_of(job: Job) -> Node:
    """What the block computes on chip for this job."""
    if isinstance(job, Store):
        return job.node if job.part is None else job.node.args[job.part]
    return job.args[0]


def values_of(job: Job) -> tuple[Node, ...]:
    """That value, and any that a reduction carries along with it."""
    return job.args if isinstance(job, Reduce) else (value_of(job),)


def operand_store(product: Product, operand: Node) -> Store | None:
    base = unviewed(operand)
    if isinstance(product, Mixture) and (operand is product.args[0] or isinstance(base, Input)):
        return None  # it reads any dtype, and its weights are an input or all ones
    return None if isinstance(base, Input) and base.dtype == product.dtype else Store(base, product.dtype)


@dataclass(frozen=True)
class Work:
    """A job in one shape of block."""

    job: Job
    scope: Scope
    products: list[Product]
    needs: list[Job]


@dataclass(frozen=True)
class Ledger:
    """The jobs that are done. `kept` is the store from which later blocks read a node."""

    graph: Graph
    state: State
    done: frozenset[Job] = frozenset()
    kept: Mapping[Node, Store] = field(default_factory=dict)

    def after(self, jobs: Iterable[Job], keep: bool = False) -> "Ledger":
        """Later blocks may read these stores: all with `keep`, or else those that round as the reference does."""
        done, kept = self.done.union(jobs), dict(self.kept)
        for store in (replace(job, part=None) for job in jobs if isinstance(job, Store)):
            precise = store.dtype == store.node.kind or store == self.intermediate(store.node)
            if (keep or precise) and done.issuperset(self.parts(store)):
                kept.setdefault(store.node, store)
        finished = frozenset(kept).union(job for job in done if not isinstance(job, Store))
        return Ledger(self.graph, replace(self.state, finished=finished), done, kept)

    def intermediate(self, node: Node) -> Store:
        """In 16 bits only where the reference rounds too: elsewhere it may be keeping digits that matter."""
        return Store(node, self.graph.rounded.get(node, node.kind))

    def returned(self, output: Output) -> Store | None:
        """The store that makes this output. There is none for an input, or for a vector made between blocks."""
        base = unviewed(output.node)
        if isinstance(base, Input):
            lasts = output.aliases or base not in self.graph.written
            return None if lasts and base.dtype == output.dtype else Store(base, output.dtype)
        return Store(base, output.dtype) if self.needs_a_block(base) else None

    def needs_a_block(self, base: Node) -> bool:
        """Whether a value is too large to work out between blocks, or is at hand in the block that reduces it."""
        reductions = reductions_in(base)
        groups = list(filter(self.state.is_group, reductions))
        pooled = groups and groups == reductions and all(r.size > rows_of(r) for r in groups)
        spread = any(r.args[0].size == base.size and (r in groups or self.state.is_row(r)) for r in reductions)
        return bool(base not in self.state.vectors or pooled or spread)

    def operand(self, product: Product, operand: Node) -> list[Job]:
        """The jobs that put a product's operand in memory."""
        if not (store := operand_store(product, operand)):
            return []
        between = not isinstance(product, Mixture) and store.node.size > 1 and not is_broadcast(store.node)
        return self.fetch(store.node) if between and not self.needs_a_block(store.node) else self.parts(store)

    def parts(self, store: Store) -> list[Job]:
        if isinstance(store.node, Concat) and not self.state.can_join(store.node):
            return [replace(store, part=index) for index in range(len(store.node.args))]
        return [store]

    def fetch(self, node: Node) -> list[Job]:
        """The jobs that put a node in memory."""

        def is_between_blocks(node: Node) -> bool:
            by_a_block = isinstance(node, Statistic) and not self.state.is_between(node)
            return node in self.state.vectors and node not in self.state.finished and not by_a_block

        jobs: list[Job] = []
        for source in walk([node], lambda inner: inner.args if is_between_blocks(inner) else ()):
            if not (is_between_blocks(source) or isinstance(source, Input | Iota) or source in self.state.finished):
                jobs += [source] if isinstance(source, Statistic) else self.parts(self.intermediate(source))
        return jobs

    def pending(self, goals: Iterable[Job]) -> dict[Job, Work]:
        """Every job that the goals still need, each in its best block."""
        works: dict[Job, Work] = {}
        scope = functools.cache(lambda frame: Scope(self.state, frame))

        def visit(job: Job) -> None:
            if job in works or job in self.done:
                return
            options = [work for frame in self._frames(job) if (work := self.work(job, scope(frame)))]
            if not options:
                raise CannotRewrite("the rewriter finds no block whose rows and columns suit the reference's views")
            works[job] = min(options, key=_awkwardness)
            for need in works[job].needs:
                visit(need)

        for goal in goals:
            visit(goal)
        return works

    def work(self, job: Job, scope: Scope) -> Work | None:
        """The job in this block, if it can be done there."""
        rows, value = scope.frame.rows, value_of(job)
        last = Step("store") if isinstance(job, Store) else reduction_step(job, scope)
        # A store has one stride for its rows, so a part's rows are those of the whole, or else lie end to end.
        uneven = isinstance(job, Store) and job.whole and job.whole.outer not in (1, rows)
        if last is None or value.size % rows or uneven:
            return None
        products = scope.products(values_of(job))
        needs = [need for product in products for arg in product.args for need in self.operand(product, arg)]
        for step in (*map(scope.step, scope.walk(values_of(job))), last):
            needs += [need for read in step.reads for need in self.fetch(read.source)]
        needs = [need for need in dict.fromkeys(needs) if need not in self.done]
        return None if job in needs or (scope.frame.batch and not products) else Work(job, scope, products, needs)

    def _frames(self, job: Job) -> Iterator[Frame]:
        """The blocks that might do the job, the most natural first."""
        value = value_of(job)
        yield from (frame_of(product) for each in values_of(job) for product in self.state.products_in(each))
        own = (r for r in reductions_in(value) if r.args[0].size == value.size and not self.state.is_group(r))
        counts = [*(r.size for r in own if r not in self.done and self.state.is_row(r)), rows_of(value)]
        if not isinstance(job, Store):
            runs = job.size // job.k if isinstance(job, Top) else job.size
            counts += [runs, value.size // runs]
        elif job.whole:
            counts.insert(0 if is_broadcast(value) else 1, job.whole.outer)
        for node in self.state.on_chip(value):
            if isinstance(node, View) and node.size == value.size:
                extents = [run.extent for run in node.layout.runs]
                counts += [math.prod(extents[:length]) for length in range(len(extents) - 1, 0, -1)]
        for rows in dict.fromkeys(counts):
            if value.size % rows == 0:
                trial = Scope(self.state, Frame(rows, 0))  # every width divides zero
                yield Frame(rows, max(node.size for node in trial.walk(values_of(job))) // rows)


def _awkwardness(work: Work) -> tuple[bool, int]:
    steps = map(work.scope.step, work.scope.walk(values_of(work.job)))
    return not work.products, sum(step.call == "copy" for step in steps)
