"""Views, located by digits and tested for overlap, against PyTorch's own indexing."""

import math
import random

import torch

from coda_agent.primitives import parse, verify
from coda_agent.primitives.ir import Buffer, View
from coda_agent.primitives.strides import locate, may_overlap

BUFFER = Buffer((4, 6, 6), torch.float32)
PLACES = torch.arange(math.prod(BUFFER.shape)).view(BUFFER.shape)


def random_view(choose, expands=True):
    view = View(BUFFER, BUFFER.shape)
    for _ in range(choose.randint(1, 5)):
        shape, axis = view.shape, choose.randrange(len(view.shape))
        match choose.choice(["permute", "slice", "select", "reshape", "reshape", "expand"][: 5 + expands]):
            case "permute":
                view = view.then("permute", tuple(choose.sample(range(len(shape)), len(shape))))
            case "slice":
                start = choose.choice([0, choose.randrange(shape[axis])])
                view = view.then(
                    "slice", axis, start, choose.randint(start + 1, shape[axis]), choose.choice([1, 1, 2, 6])
                )
            case "select" if len(shape) > 1:
                view = view.then("select", axis, choose.randrange(-shape[axis], shape[axis]))
            case "expand":
                view = view.then("reshape", (*shape[:axis], 1, *shape[axis:]))
                view = view.then("expand", (*shape[:axis], 3, *shape[axis:]))
            case _:
                rows = choose.choice([n for n in range(1, 37) if math.prod(shape) % n == 0])
                view = view.then("reshape", choose.choice([(rows, -1), (-1, 1, rows), (-1,)]))
    return view


def test_digits_give_each_elements_place():
    choose, several = random.Random(0), 0
    for view in (random_view(choose) for _ in range(1500)):
        if found := locate(view, PLACES.stride()):
            places = torch.tensor(found[0])
            for size, digits in zip(view.shape, found[1], strict=True):
                offsets = torch.arange(10**4).as_strided([n for n, _ in digits], [stride for _, stride in digits])
                places = places[..., None] + offsets.flatten()[:size]
            assert torch.equal(places, view.of(PLACES)), view.steps
            several += any(len(digits) > 1 for digits in found[1])
    assert several > 100


def test_views_that_share_an_element_may_overlap_and_most_others_do_not():
    choose, apart, known = random.Random(1), 0, 0
    for view, target in ((random_view(choose), random_view(choose, expands=False)) for _ in range(1000)):
        shared = bool(torch.isin(view.of(PLACES).contiguous(), target.of(PLACES).contiguous()).any())
        assert may_overlap(view, target) or not shared, (view.steps, target.steps)
        apart, known = apart + (not shared), known + (not may_overlap(view, target))
    assert known > 0.8 * apart > 80


def test_a_block_may_write_beside_what_it_reads_at_any_size():
    views = [("g[:n, n:].T", "g[n:, :n]"), ("g.T[n:, :n]", "g[n:, :n]"), ("g[:, ::2]", "g[:, 1::2]")]
    for read, written in views:
        source = f"def kernel(g, n):\n    with tiles({read}) as t:\n        store(t, into={written})\n    return g"
        for n in range(6):
            assert verify(parse(source), [torch.ones(4, 4), n]).mutated == (0,)
