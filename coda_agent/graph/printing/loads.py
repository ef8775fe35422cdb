"""Prints a block's reads from memory, each in the shape that its primitive takes."""

import math
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import mul

from coda_agent.graph.algebra import narrowed
from coda_agent.graph.layout import Layout, Shape, dense, moving, split, spreading, strided
from coda_agent.graph.nodes import Input, Mixture, Node, Product, Routed, layout_of, unviewed
from coda_agent.graph.planning.blocks import Block
from coda_agent.graph.planning.jobs import Store, operand_store
from coda_agent.graph.planning.steps import Access, Step
from coda_agent.graph.printing.spelling import call
from coda_agent.graph.printing.vectors import Listing
from coda_agent.graph.printing.views import viewed


def row_shape(block: Block, listing: Listing) -> Shape:
    """The block's rows as its tensors have them, or else as finely split as their views need."""
    frame = block.scope.frame
    if isinstance(frame.owner, Input):
        return frame.owner.shape
    if isinstance(mixture := frame.owner, Mixture):
        results = mixture.args[1]
        tokens = listing.memory[operand_store(mixture, results) or unviewed(results)].shape[:-2]
        return tokens if tokens and math.prod(tokens) == frame.rows else (frame.rows,)
    accesses = [block.scope.read(left) for product in block.products for left, _ in product.terms]
    accesses += [step.reads[-1] for step in block.steps if step.reads and step.call != "index"]
    cuts = {cut for access in accesses for cut in accumulate((run.extent for run in access.rows.runs), mul)}
    cuts |= {job.whole.outer for job in block.jobs if isinstance(job, Store) and job.whole}
    if frame.batch > 1:  # the rows of one product in the batch are one dimension
        cuts = {cut for cut in cuts if frame.batch % cut == 0} | {frame.batch}
    shapes = {key.node if isinstance(key, Store) else key: tensor.shape for key, tensor in listing.memory.items()}
    for shape in (shapes.get(access.source, ()) for access in accesses):
        for leading in filter(None, (shape[:-1], *(shape[:length] for length in range(1, len(shape) + 1)))):
            batched = frame.batch <= 1 or math.prod(leading[:-1]) == frame.batch
            if math.prod(leading) == frame.rows and batched and cuts <= {1, *accumulate(leading, mul)}:
                return leading
    steps = list(pairwise(sorted(cuts | {1, frame.rows})))
    if not steps or any(after % before for before, after in steps):
        return (frame.rows,)
    return (*(after // before for before, after in steps), *[1] * (frame.batch == frame.rows))


@dataclass(frozen=True)
class Loader:
    listing: Listing
    rows: Shape
    width: int

    def operands(self, product: Product, left: Node, right: Node) -> tuple[str, str]:
        rows, inner, batch = self.rows, product.inner(left), self.rows[:-1] if product.batch > 1 else ()
        if product.ids and len(rows) > 1:
            by_token = spreading((product.rows // rows[-1], rows[-1], inner), (True, False, True))
            if shared := narrowed(left, by_token):
                left, rows = shared, rows[:-1]
        return self.operand(product, left, *rows, inner), self.operand(product, right, *batch, inner, product.columns)

    def operand(self, product: Product, node: Node, *shape: int) -> str:
        base, layout = unviewed(node), layout_of(node)
        if isinstance(base, Routed):
            layout, shape = strided([(base.shape[0], base.size), *layout.runs], layout.offset), (base.shape[0], *shape)
        store = operand_store(product, node)
        if store and store not in self.listing.memory:  # it is small, and is worked out between blocks
            dtype = self.listing.dtype(store.dtype, product)
            return viewed(self.listing.cast(self.listing.tensor(base), dtype), layout, shape).text
        return viewed(self.listing.memory[store or base], layout, shape).text

    def view(self, access: Access, layout: Layout, *shape: int, broadcasts: bool = False) -> str:
        """A load passes over dimensions of size 1."""
        tensor = self.listing.tensor(access.source)
        alike = [size for size in tensor.shape if size != 1] == [size for size in shape if size != 1]
        if alike and layout == dense(math.prod(tensor.shape)) and (len(shape) == 1 or tensor.shape[-1:] == shape[-1:]):
            return tensor.text
        return viewed(tensor, layout, shape, broadcasts).text

    def by_rows(self, access: Access, across: Layout | None = None, broadcasts: bool = False) -> str:
        """The tensor as [rows..., columns], or without `across`, as [rows...]."""
        layout = strided((*access.rows.runs, *(across.runs if across else ())), access.offset)
        tensor = self.listing.tensor(access.source)
        if across is None and tensor.shape == (*self.rows, 1) and layout == dense(layout.size):
            return tensor.text
        return self.view(access, layout, *self.rows, *([across.size] if across else []), broadcasts=broadcasts)

    def load(self, step: Step) -> str:
        access, name = step.reads[0], step.call
        across = moving(access.columns)
        first_row = Layout(across.runs, access.offset)
        if len(step.reads) == 2:
            entries = self.view(access, access.layout, access.rows.size, access.columns.size)
            return call(name, [entries, self.by_rows(step.reads[1])])
        if name == "scalar":
            return self.listing.tensor(access.source).text if access.source.size == 1 else self.view(access, first_row)
        if name == "per_row":
            return call(name, [self.by_rows(access, broadcasts=True)])
        if name == "copy":
            return call("tile", [self.by_rows(access, access.columns)])
        shared = name != "per_group" or access.columns.size == self.width
        span = [] if shared else [self.listing.number(access.columns.runs[-1].extent)]
        if not any(access.rows.pattern):
            vector = viewed(self.listing.tensor(access.source), first_row, [across.size]).text
            return call(name, [vector if name == "per_group" else self.view(access, first_row, across.size), *span])
        sides = split(access.rows, (math.prod(self.rows[:-1]), self.rows[-1]))
        if name != "per_group" and sides and sides[0].pattern == (False,) and not sides[1].repeats:
            by_position = strided((*sides[1].runs, *across.runs), access.offset)
            return call("table", [self.view(access, by_position, self.rows[-1], across.size)])
        return call(name, [self.by_rows(access, across, broadcasts=name == "tile"), *span])
