"""Prints a plan as a program."""

import math
from collections import Counter

import torch

from coda_agent.graph.layout import columns, strided
from coda_agent.graph.nodes import (
    CannotRewrite,
    Input,
    Map,
    Mixture,
    Node,
    Statistic,
    Top,
    View,
    is_broadcast,
    unviewed,
)
from coda_agent.graph.planning.blocks import Block, Plan
from coda_agent.graph.planning.jobs import Store, value_of, values_of
from coda_agent.graph.planning.steps import Access, Step, reduction_step
from coda_agent.graph.printing.loads import Loader, row_shape
from coda_agent.graph.printing.numbers import Numbers
from coda_agent.graph.printing.spelling import LONGEST, call, index, width
from coda_agent.graph.printing.tidying import tidied
from coda_agent.graph.printing.vectors import Listing
from coda_agent.graph.printing.views import Tensor, viewed


def program(plan: Plan, parameters: dict[str, str], number: Numbers) -> str:
    """`parameters` gives the program's name for each of the task's inputs."""
    listing = Listing(plan, parameters, number)
    listing.lines += [f"assert {condition}" for condition in number.conditions()]
    for block in plan.blocks:
        lines = _BlockPrinter(listing, block).lines()  # which may first add the vectors that the block reads
        listing.lines += lines
    for output, store in plan.copies:
        assert output.into
        source, target = listing.output(output, store), listing.target(output.into, output.shape).text
        name = listing.names.new("t")
        listing.lines += [f"with tiles({source}) as {name}:", f"    store({name}, into={target})"]
    results = [listing.output(output, store) for output, store in plan.results]
    body = "".join(f"    {line}\n" for line in [*listing.lines, f"return {', '.join(results)}"])
    return tidied(f"def kernel({', '.join(parameters.values())}):\n{body}", number.sizes(), listing.names)


class _BlockPrinter:
    def __init__(self, listing: Listing, block: Block) -> None:
        self.listing, self.block, self.names = listing, block, listing.names
        self.step, self.frame, self.number = block.scope.step, block.scope.frame, listing.number
        self.rows = row_shape(block, listing)
        self.loader = Loader(listing, self.rows, self.frame.width)
        self.dtype = torch.float32  # what `store` writes unless told otherwise
        self.body: list[str] = []
        self.texts: dict[Node, str] = {}
        self.splits: dict[tuple[Node, int], list[str]] = {}
        users = {(None if self.step(n).call == "split" else n, *self.step(n).args) for n in block.nodes}
        self.inner_uses = Counter(arg for _, *args in users for arg in args)
        self.spread = {self.step(n).args[0] for n in block.nodes if self.step(n).call in ("same", "spread")}
        self.uses = self.inner_uses + Counter(x for job in block.jobs if job not in block.nodes for x in values_of(job))

    def lines(self) -> list[str]:
        owner = self.frame.owner
        header = (
            self._combine(owner) if isinstance(owner, Mixture) else self._gemm() if self.frame.batch else self._tiles()
        )
        results: dict[Node | Store, Tensor] = {}
        order = {node: place for place, node in enumerate(self.listing.graph.nodes)}
        for job in sorted(self.block.jobs, key=lambda job: (not isinstance(job, Store), order.get(value_of(job), 0))):
            if not isinstance(job, Store):
                results |= {} if job in results else self._reduction(job)
            elif job.part is None:
                results[job] = self._store(job)
            else:
                self._store_part(job, job.part)
        self.listing.memory |= results
        self.names.end_block()
        return [header, *(f"    {line}" for line in self.body)]

    def _gemm(self) -> str:
        products = self.block.products
        self.dtype = products[0].dtype
        sums = [[self.loader.operands(product, *term) for term in product.terms] for product in products]
        if all(len(terms) == 1 and terms[0][0] == sums[0][0][0] for terms in sums):
            arguments = [sums[0][0][0], *(terms[0][1] for terms in sums)]
        else:
            arguments = [" + ".join(f"{left} @ {right}" for left, right in terms) for terms in sums]
        if self.frame.owner:
            arguments.append(f"experts={self.listing.memory[self.frame.owner].text}")
        names = list(map(self.names.of_accumulator, products)) if products[1:] else [self.names.local("acc")]
        for product, name in zip(products, names, strict=True):
            self.texts[product] = name
            self._round(product)
        return f"with {call('gemm', arguments)} as ({', '.join(names)}):"

    def _combine(self, mixture: Mixture) -> str:
        weights, results = mixture.args
        rows, source = (*self.rows, mixture.inner(weights)), unviewed(results)
        self.dtype = source.dtype if isinstance(source, Input) else mixture.dtype
        arguments = [self.loader.operand(mixture, results, *rows, mixture.columns)]
        arguments += [self.loader.operand(mixture, weights, *rows)] if isinstance(weights, Input) else []
        self.texts[mixture] = name = self.names.local("mixed")
        self._round(mixture)
        return f"with {call('combine', arguments)} as {name}:"

    def _tiles(self) -> str:
        """A block is opened on one of its tiles, or if it reads none, on something that it repeats to that shape."""
        shape = (*self.rows, self.frame.width)
        steps = {node: self.step(node) for node in self.block.nodes if node.size == math.prod(shape)}
        loads = [node for node, step in steps.items() if len(step.reads) == 1 and step.call != "index"]
        if node := max(loads, key=lambda node: (steps[node].call == "tile", not is_broadcast(node)), default=None):
            source, layout = steps[node].reads[0].source, steps[node].reads[0].layout
            self.texts[node] = name = self.names.local(self.names.given(node), "t", "loaded")
        else:
            source = next(key for key in self.listing.memory if isinstance(key, Input))
            layout, name = strided([(math.prod(shape), 0)]), "_"
        stored = source if isinstance(source, Input) else self.listing.plan.kept.get(source)
        self.dtype = stored.dtype if stored and stored.dtype.is_floating_point else torch.float32
        return f"with tiles({viewed(self.listing.tensor(source), layout, shape).text}) as {name}:"

    def _value(self, node: Node) -> str:
        if node not in self.texts:
            step = self.step(node)
            text = self._call(node, step)
            while width(text) > LONGEST and (parts := [arg for arg in step.args if self._can_be_named(arg)]):
                self._bind(max(parts, key=lambda arg: width(self.texts[arg])))
                text = self._call(node, step)
            self.texts[node] = text
            wanted = self.uses[node] > 1 or node in self.spread or node in self.block.jobs
            if not self._round(node) and wanted and self._can_be_named(node):
                self._bind(node)
        return self.texts[node]

    def _can_be_named(self, node: Node) -> bool:
        return self.step(node).call != "number" and not self.texts.get(node, "_").isidentifier()

    def _bind(self, node: Node) -> None:
        step, wishes = self.step(node), self.names.wishes(node)
        if step.call == "index":
            wishes = ["column" if any(step.reads[0].columns.pattern) else "row"]
        elif step.reads:
            source = self.listing.tensor(step.reads[0].source).text
            initial = [source[0]] if source[0] not in "lo" else []
            wishes = [*filter(None, [self.names.given(node)]), *initial, f"{source}_tile"]
        name = (self.names.new if node in self.block.jobs else self.names.local)(*wishes)
        self.body.append(f"{name} = {self.texts[node]}")
        self.texts[node] = name

    def _round(self, node: Node) -> bool:
        dtype, step = self.listing.plan.roundings.get(node), self.step(node)
        jobs = [job for job in self.block.jobs if node in values_of(job)]
        stored = {job.dtype if isinstance(job, Store) else None for job in jobs}
        if not dtype or step.reads or not node.args or isinstance(node, View) or torch.float32 in stored:
            return False
        if not self.inner_uses[node] and stored == {dtype}:  # the store rounds it
            return False
        self.texts[node] = call("cast", [self.texts[node], self.listing.dtype(dtype, node)])
        self._bind(node)
        return True

    def _call(self, node: Node, step: Step) -> str:
        if step.call == "number":
            return self.number(*step.numbers)
        if step.call == "split":
            return self._split(step.args[0], *step.numbers)
        if step.call == "index":
            return self._index(node, *step.reads)
        if step.reads:
            return self.loader.load(step)
        # Arithmetic with a full tile spreads a group's statistic by itself.
        full = isinstance(node, Map) and any(arg.depth and not is_broadcast(arg) for arg in step.args)
        args = (self.step(arg).args[0] if full and self.step(arg).call == "spread" else arg for arg in step.args)
        return call(step.call, [*map(self._value, args), *self._constants(step)])

    def _constants(self, step: Step) -> list[str]:
        options = (f"{name}={None if value is None else self.number(value)}" for name, value in step.options)
        return [*map(self.number, step.numbers), *options]

    def _split(self, node: Node, head: int, side: int) -> str:
        if (node, head) not in self.splits:
            value = self._value(node)
            parts = call("pairs", [value]) if head == 2 else call("halves", [value, self.number(head)])
            given = {self.step(other): self.names.given(other) for other in self.block.nodes}
            whole = value if value.isidentifier() else self.names.subject(node)
            self.splits[node, head] = [
                self.names.local(given.get(Step("split", (node,), numbers=(head, at))), name, f"{whole}_{name}")
                for at, name in enumerate(("even", "odd") if head == 2 else ("lo", "hi"))
            ]
            self.body.append(f"{', '.join(self.splits[node, head])} = {parts}")
        return self.splits[node, head][side]

    def _index(self, node: Node, access: Access) -> str:
        like = ""
        if any(access.columns.pattern) and node.size != self.frame.rows * self.frame.width:
            others = [other for other in self.block.nodes if other.size == node.size and other.depth]
            if not others:
                raise CannotRewrite("the rewriter has no rule for an `arange` over part of a block's columns")
            self._value(others[0])
            if self._can_be_named(others[0]):
                self._bind(others[0])
            like = self.texts[others[0]]
        terms = index(access.rows, "row_index()", self.number)
        terms += index(access.columns, f"column_index({like})", self.number)
        return f"({' + '.join([*terms, self.number(access.offset)] if access.offset or not terms else terms)})"

    def _stored_name(self, store: Store) -> str:
        node, wishes = store.node, self.names.wishes(store.node)
        if Store(node, store.dtype) not in self.listing.plan.returned:
            bound = self.texts.get(node)
            return self.names.new(f"{bound}_stored", *wishes) if bound in wishes else self.names.new(*wishes)
        if given := self.names.given(node):
            return self.names.new(given, f"{given}_out")
        unnamed = {each for _, each in self.listing.plan.results if each and not self.names.given(each.node)}
        return self.names.new(
            *(["out"] if len(unnamed) <= 1 else [f"{self.names.subject(node)}_out", f"{wishes[0]}_out"])
        )

    def _dtype_option(self, job: Store) -> str:
        returned = (output for output, store in self.listing.plan.results if store == Store(job.node, job.dtype))
        gradient_of = next((output.gradient_of for output in returned), None)
        return f"dtype={self.listing.dtype(job.dtype, job.node, gradient_of)}"

    def _store(self, job: Store) -> Tensor:
        plan, shape = self.listing.plan, (*self.rows, job.node.size // self.frame.rows)
        if job in plan.in_place:
            target = self.listing.target(plan.in_place[job], shape)
            self.body.append(call("store", [self._value(job.node), f"into={target.text}"]))
            if all(store != job for _, store in plan.results):
                return target
        options = [self._dtype_option(job)] if job.dtype != self.dtype else []
        text, name = call("store", [self._value(job.node), *options]), self._stored_name(job)
        self.body.append(f"{name} = {text}")
        return self.listing.text(name, shape)

    def _store_part(self, job: Store, part: int) -> None:
        whole, key, memory = job.whole, Store(job.node, job.dtype), self.listing.memory
        assert whole
        if key not in memory:
            shape = (*self.rows, whole.width) if whole.outer == self.frame.rows else (whole.outer, whole.width)
            memory[key] = self.listing.text(self._stored_name(job), shape)
            self.listing.lines.append(
                f"{memory[key].text} = {call('empty', [*map(self.number, shape), self._dtype_option(job)])}"
            )
        layout = columns(whole.outer, whole.width, *whole.bounds[part])
        target = viewed(memory[key], layout, (*self.rows, layout.size // self.frame.rows))
        self.body.append(call("store", [self._value(value_of(job)), f"into={target.text}"]))

    def _reduction(self, job: Statistic) -> dict[Node | Store, Tensor]:
        step = reduction_step(job, self.block.scope)
        assert step
        listed = [job.k] if isinstance(job, Top) else []
        runs = job.size // math.prod(listed)
        shape = (*self.rows, runs // self.frame.rows) if step.call.startswith("group") else self.rows
        shape = (runs,) if step.call.startswith("column") else (*shape, *listed)
        if job in self.block.nodes and self.step(job).call == step.call:  # it is used on chip too
            return {job: self.listing.text(self._value(job), shape)}
        text = call(
            step.call, [*map(self._value, step.args), *map(self.loader.by_rows, step.reads), *self._constants(step)]
        )
        results = [job.of(job.args[0], indices) for indices in (False, True)] if isinstance(job, Top) else [job]
        names = {node: self.names.new(*self.names.wishes(node)) for node in results if node in self.block.jobs}
        self.body.append(f"{', '.join(names.get(node, '_') for node in results)} = {text}")
        return {node: self.listing.text(name, shape) for node, name in names.items()}
