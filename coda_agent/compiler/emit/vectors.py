"""The small kernels between blocks: they finish reductions, with the arithmetic that follows fused in."""

import math
from collections.abc import Iterator, Sequence
from graphlib import TopologicalSorter

from coda_agent.compiler.device.statistics import traits_of
from coda_agent.compiler.emit import maps, partials
from coda_agent.compiler.emit.partials import step
from coda_agent.compiler.emit.source import TYPES, Code, Parameters, triton_kernel
from coda_agent.compiler.memory import Memory, Strided
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.primitives import ir
from coda_agent.primitives.dropout import KEPT
from coda_agent.primitives.ir import Buffer, Node, Reduction, Vector, View
from coda_agent.primitives.lanes import ceil_div, padded

# A vector to put in memory, or a whole vector to reduce to partials.
Job = Buffer | Reduction

WARPS = 8
TILE = 8192  # the partials that one program has on their way at once
FEW_PARTS = 32
FEW_WORDS = 4  # of fields in all; with more, fewer parts are loaded at once, to fit in registers
SECTOR = 8  # partials in the 32 bytes that L2 serves at once
PROGRAMS = 128  # about one for each multiprocessor
LONG = 2**18  # plain arithmetic on so many entries gives each thread several, and still fills the GPU


def value_of(job: Job) -> Node:
    node = job.computed if isinstance(job, Buffer) else job.value
    assert node
    return node


def _nodes_of(*jobs: Job) -> list[Node]:
    return list(
        ir.walk(node for job in jobs for node in ([value_of(job)] if isinstance(job, Buffer) else job.operands))
    )


def rounds(views: Sequence[View], done: set[Job]) -> Iterator[list[Job]]:
    """The jobs that these views wait for, in lists that one kernel can do, in an order that works."""
    waits: dict[Job, list[Job]] = {}
    pending: list[Job] = [view.buffer for view in views if view.buffer.computed]
    while pending:
        job = pending.pop()
        if job not in waits and job not in done:
            nodes = _nodes_of(job)
            needs: list[Job] = [node.view.buffer for node in nodes if node.view and node.view.buffer.computed]
            needs += [node.attribute for node in nodes if node.op is ir.REDUCED and node.attribute.axis == "vector"]
            waits[job] = [need for need in needs if need not in done]
            pending += needs
    sorter = TopologicalSorter(waits)
    sorter.prepare()
    while sorter.is_active():
        ready = list(sorter.get_ready())
        yield ready
        done.update(ready)
        sorter.done(*ready)


def riders(jobs: Sequence[Job], views: Sequence[View], memory: Memory, done: set[Job]) -> list[Job]:
    """Vectors that are wanted later, but need only partials that these jobs finish, such as a top-k's indices."""

    def sources(*some: Job) -> set[Strided | None]:
        leaves = [node for node in _nodes_of(*some) if node.op in (ir.READ, ir.REDUCED)]
        return {memory.partials.get(node.attribute) if node.op is ir.REDUCED else None for node in leaves}

    finished = sources(*jobs) - {None}
    later = dict.fromkeys(view.buffer for view in views if view.buffer.computed)
    return [job for job in later if job not in done and job not in jobs and set() < sources(job) <= finished]


def emit(jobs: Sequence[Job], memory: Memory, target: Target) -> Emitted:
    """One kernel, in which unrelated jobs have programs of their own."""
    parameters, code, grid, first = Parameters(), Code(), 0, ""
    lots = _related(jobs, memory)
    for number, lot in enumerate(lots):
        section = _Section(lot, memory, parameters)
        grid += section.programs
        last = number == len(lots) - 1
        end = "" if last else parameters.size(parameters.fresh("end"), grid)
        header = "else" if last else f"{'elif' if number else 'if'} tl.program_id(0) < {end}"
        with code.under(header, when=len(lots) > 1):
            section.write(code, f"(tl.program_id(0) - {first})" if first else "tl.program_id(0)")
        first = end
    return triton_kernel(code, parameters, grid, target, WARPS)


def _source(node: Node, memory: Memory) -> Node | Strided:
    """Statistics that share their partials come from one source."""
    return memory.partials[node.attribute] if node.op is ir.REDUCED else node


def _related(jobs: Sequence[Job], memory: Memory) -> list[list[Job]]:
    """Jobs that have a vector in common, and so a length, go together: it is then computed once."""
    lots: list[tuple[list[Job], set[Node | Strided]]] = []
    for job in jobs:
        nodes = {_source(node, memory) for node in _nodes_of(job) if isinstance(node.type, Vector)}
        met = [lot for lot in lots if lot[1] & nodes]
        lots = [lot for lot in lots if not lot[1] & nodes]
        lots.append(([*(other for lot in met for other in lot[0]), job], nodes.union(*(lot[1] for lot in met))))
    return [lot for lot, _ in lots]


def _lanes(length: int, parts: int) -> int:
    """The results of one program. Few results with many parts each are spread thin, so that no program takes long."""
    if not parts and length >= LONG:
        return LONG // PROGRAMS
    if parts <= FEW_PARTS:
        return 128
    return min(max(padded(length) // PROGRAMS, SECTOR), 32, ceil_div(padded(length), SECTOR))


class _Section:
    """Each lane has one entry of the vectors. If a statistic gives lists, each list has a padded run of lanes."""

    def __init__(self, jobs: Sequence[Job], memory: Memory, parameters: Parameters) -> None:
        self.jobs, self.memory, self.parameters = jobs, memory, parameters
        self.nodes, shape = _nodes_of(*jobs), value_of(jobs[0]).shape
        self.length = math.prod(shape)
        reductions = [node.attribute for node in self.nodes if node.op is ir.REDUCED]
        # Of the reductions that share some partials, the one with the most fields finishes them for all.
        reductions.sort(key=lambda reduction: traits_of(reduction.statistic).words)
        self.reductions = {memory.partials[reduction]: reduction for reduction in reductions}
        self.entries = max((math.prod(reduction.statistic.shape) for reduction in reductions), default=1)
        parts, run = max((tensor.shape[1] for tensor in self.reductions), default=0), padded(self.entries)
        lanes = _lanes(self.length, parts)
        if any(reduction.axis == "column" for reduction in reductions):  # hundreds of parts, long gone from the cache
            lanes = min(lanes, max(TILE // 2 // padded(max(parts, 1)), SECTOR))
        self.lanes = max(lanes, run) if shape else 1
        self.programs = ceil_div(self.length // self.entries * run, self.lanes)
        self.index, self.inside = parameters.fresh("index"), parameters.fresh("inside")

    def write(self, code: Code, program: str) -> None:
        parameters, names, memory = self.parameters, dict[Node, str](), self.memory
        self.locate(code, program)
        # Every load starts before the first fold, whose barriers no load could cross.
        sources = {_source(node, memory): node for node in self.nodes if node.op in (ir.READ, ir.REDUCED)}
        fetched = {source: self.fetch(code, node) for source, node in sources.items()}
        folded: dict[Strided, str] = {}
        for node in self.nodes:
            if node.op is ir.READ:
                expression = f"arithmetic.widen({fetched[node]})"
            elif node.op is ir.REDUCED:
                if (tensor := memory.partials[node.attribute]) not in folded:
                    folded[tensor] = self.fold(code, tensor, fetched[tensor])
                expression = step(node.attribute.statistic, "result", folded[tensor])
            elif node.op is KEPT:
                keys = f"arithmetic.dropout_keys({', '.join(names[operand] for operand in node.operands)})"
                expression = f"arithmetic.kept({keys}, {self.index})"
            else:
                expression = maps.expression(node, [names[operand] for operand in node.operands], parameters)
            names[node] = parameters.fresh("v")
            code.add(f"{names[node]} = {expression}", node.line)
        for job in self.jobs:
            code.add(self.store(job, names, program), value_of(job).line)

    def locate(self, code: Code, program: str) -> None:
        index, inside, entries, run = self.index, self.inside, self.entries, padded(self.entries)
        code.add(f"{index} = {program} * {self.lanes} + tl.arange(0, {self.lanes})")
        length = self.parameters.size(self.parameters.fresh("length"), self.length, aligned=self.lanes > 128)
        if entries < run:
            code.add(f"{index} = tiles.padded_columns(0, {index}, {length}, {entries}, {run})")
        code.add(f"{inside} = {index} < {length}")
        if entries > 1:
            code.add(f"{index}_list = {program} * {self.lanes // run} + tl.arange(0, {self.lanes // run})")
            code.add(f"{inside}_list = {index}_list < {length} // {entries}")

    def fetch(self, code: Code, node: Node) -> str:
        if node.op is ir.READ:
            tensor = self.memory.find(node.attribute.then("reshape", (self.length,)))
            loaded = f"tl.load({self.parameters.address('in', tensor, self.index)}, {self.inside})"
        else:
            loaded = self.load(self.memory.partials[node.attribute], "0")
        name = self.parameters.fresh("fetched")
        code.add(f"{name} = {loaded}", node.line)
        return name

    def depth(self, tensor: Strided) -> int:
        """How many parts of some partials are loaded at once."""
        lanes = self.lanes // padded(math.prod(self.reductions[tensor].statistic.shape))
        words = sum(each.shape[0] for each in self.reductions)
        most = TILE // lanes // (padded(words) // 2 if words > FEW_WORDS else 1)
        return max(min(padded(max(tensor.shape[1], 1)), most), 1)

    def count(self, tensor: Strided) -> str:
        return self.parameters.size(f"{self.parameters.pointer('partials', tensor)}_count", tensor.shape[1])

    def load(self, tensor: Strided, first: str) -> str:
        reduction, (name, field) = self.reductions[tensor], partials.pointer(tensor, self.parameters)
        suffix = "_list" * (math.prod(reduction.statistic.shape) > 1)
        parts, results = f"({first} + tl.arange(0, {self.depth(tensor)}))[:, None]", f"{self.index}{suffix}[None, :]"
        address = self.parameters.address("partials", tensor, None, parts, results, aligned=False)
        mask = f"({parts} < {self.count(tensor)}) & {self.inside}{suffix}[None, :]"
        if run := self.memory.runs.get(tensor):
            width = reduction.value.width or 0
            sizes = [
                self.parameters.size(f"{name}_span", min(reduction.span, width)),
                self.parameters.size(f"{name}_width", width),
            ]
            mask += f" & ({parts} < tiles.parts_written({results}, {run}, {', '.join(sizes)}))"
        return partials.load(reduction.statistic, address, field, mask)

    def fold(self, code: Code, tensor: Strided, running: str) -> str:
        statistic = self.reductions[tensor].statistic
        if tensor.shape[1] > (depth := self.depth(tensor)):
            first = self.parameters.fresh("first")
            with code.under(f"for {first} in range({depth}, {self.count(tensor)}, {depth})"):
                code.add(f"{running} = {step(statistic, 'merge', running, self.load(tensor, first))}")
        code.add(f"{running} = {step(statistic, 'fold', running, 0)}")
        return running

    def store(self, job: Job, names: dict[Node, str], program: str) -> str:
        if isinstance(job, Buffer):
            target = self.memory.find_writable(View(job, job.shape).then("reshape", (self.length,)))
            narrowed = f"arithmetic.narrow({names[value_of(job)]}, {TYPES[job.dtype][1]})"
            return f"tl.store({self.parameters.pointer('out', target)} + {self.index}, {narrowed}, {self.inside})"
        tensor = partials.allocate(self.memory, job, self.programs, 1)
        fields = partials.fields_of(job.statistic, [names[n] for n in job.operands], lambda: self.index, self.inside)
        return partials.store(tensor, self.parameters, step(job.statistic, "fold", fields, 0), program, "0", "None")
