"""Size classes. Calls in one class share their plans, so that only the first is planned, compiled and tuned."""

from collections.abc import Hashable, Sequence

from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan.stages import split
from coda_agent.compiler.plan.workload import expert_count
from coda_agent.primitives.ir import Argument, Block, Program, Term, View
from coda_agent.primitives.lanes import padded, place
from coda_agent.primitives.rows import statistics_in


def class_of(program: Program, arguments: Sequence[Argument]) -> Hashable:
    memory = Memory(arguments)
    dtypes = [getattr(argument, "dtype", None) for argument in arguments]
    return *dtypes, *(block_class(block, memory) for block in program.blocks)


def block_class(block: Block, memory: Memory) -> Hashable:
    """All that a block's plans depend on, apart from its epilogue's arithmetic."""
    sizes = _rounded_up(block.batch), _rounded_up(block.height), block.width, expert_count(block)
    terms = [_term_class(term, memory) for term in block.terms]
    return *sizes, *terms, block.hints, *_tile_class(block)


def _tile_class(block: Block) -> tuple[Hashable, ...]:
    """What a tile must hold whole: in the block, and in each part that it may be split into."""
    placement, parts = place(block), statistics_in(block.results) and split(block)
    of_parts = (*_tile_class(parts.first), *_tile_class(parts.rest)) if parts else ()
    return placement.accumulator, placement.least_chunk, *of_parts


def _term_class(term: Term, memory: Memory) -> Hashable:
    left = memory.find(term.left)
    # A transposed left operand, as in a weight's gradient, has its tokens along K.
    depth = left.shape[2] if left.strides[2] == 1 else _rounded_up(left.shape[2])
    return depth, _operand_class(term.left, memory), _operand_class(term.right, memory)


def _operand_class(view: View, memory: Memory) -> Hashable:
    found = memory.find(view)
    if view.buffer.quantization:
        return view.buffer.quantization, view.buffer.shape, found.offset, found.strides
    return found.suits_tma, found.transposed().suits_tma


def _rounded_up(count: int) -> int:
    return count and padded(count)
