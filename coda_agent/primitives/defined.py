"""The rule for a program that is to be judged: its results and its time owe nothing to what memory held before.

No comparison can show that. Under a check such memory holds NaN, which a program can tell from what it holds later.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from coda_agent.errors import ProgramError
from coda_agent.primitives import ir
from coda_agent.primitives.ir import Buffer, Program, View
from coda_agent.primitives.meaning import with_part


def require_defined(program: Program) -> None:
    """Raises if it has a count, or reads or returns an element that it has not written. Its sizes are numbers."""
    whole: set[Buffer] = set()
    partly: dict[Buffer, Tensor] = {}

    def written(buffer: Buffer) -> Tensor:
        return partly.get(buffer, torch.zeros((), dtype=torch.bool, device="cpu").expand(buffer.shape))

    def require_written(views: Sequence[View], user: str, line: int = 0) -> None:
        for view in ir.views_behind(views):
            buffer = view.buffer
            if buffer.argument is None and not (buffer.computed or buffer in whole or view.of(written(buffer)).all()):
                cause = f"{user} elements of an `empty` {View(buffer, buffer.shape)} that no earlier block has stored"
                raise ProgramError(cause, "Store to all of it first, or take only the part that is stored.", line)

    for block in program.blocks:
        if block.counts:
            hint = "A count leaves rows undefined, or makes the time depend on the values. Slice, or use `where`."
            raise ProgramError("a program that is judged cannot have `live_rows` or `live_k`", hint, block.line)
        require_written(block.reads, "this block reads", block.line)
        for target in (store.target for store in block.stores if store.target.buffer.argument is None):
            if target.is_whole:
                whole.add(target.buffer)
            elif target.buffer not in whole:
                stored = torch.ones(target.shape, dtype=torch.bool, device="cpu")
                partly[target.buffer] = with_part(written(target.buffer).contiguous(), target.steps, stored)
    require_written(program.outputs, "the outputs need")
