import itertools
import random

import pytest
from triton.experimental.gluon import language as gl

from coda_agent.compiler.layout.registers import accumulator, row_major
from tests.compiler.layout.front_end import from_gluon
from tests.compiler.layout.threads import covers, held

WGMMA = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 16])
SHAPES = list(itertools.product((64, 128), (1, 2, 4, 8, 16, 64, 256)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_anchors_are_tritons(shape):
    assert accumulator(*shape) == from_gluon(WGMMA, shape)
    for vector, warps in ((4, 4), (8, 8)):
        across = min(max(shape[1] // vector, 1), 32)
        blocked = gl.BlockedLayout([1, vector], [32 // across, across], [warps, 1], [1, 0])
        assert row_major(*shape, vector, warps) == from_gluon(blocked, shape)


@pytest.mark.parametrize("seed", range(12))
def test_each_operation_leaves_every_element_in_the_threads_that_had_its_sources(seed):
    draw = random.Random(seed)
    layout = accumulator(draw.choice((64, 128)), draw.choice((8, 16, 32)))
    for _ in range(3):
        before, size = held(layout), 1 << draw.randrange(layout.columns.bit_length())
        operation = draw.choice(("fold", "split" if (0, size) in layout.registers else "join"))
        if operation == "fold":
            layout, images = layout.folded(size), [[c // size] for c in range(layout.columns)]
        elif operation == "split":
            layout, images = layout.split(size), [[c // (2 * size) * size + c % size] for c in range(layout.columns)]
        else:
            firsts = [c // size * 2 * size + c % size for c in range(layout.columns)]
            layout, images = layout.joined(size), [[first, first + size] for first in firsts]
        after = held(layout)
        assert after == [{(row, image) for row, column in thread for image in images[column]} for thread in before]
        assert covers(layout)
