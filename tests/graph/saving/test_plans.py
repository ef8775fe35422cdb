"""The programs that a layer's two passes become, and how they round."""

import functools
import operator
import re

import pytest
import torch
from torch._subclasses.fake_tensor import is_fake

from coda_agent.graph.regions import cut, programs, replace
from coda_agent.primitives import meaning, parse, verify
from tests.graph.saving.layers import LAYERS, Passes, draw, step


def fused(function, sources):
    """Each region runs as its program's meaning, which rounds where a kernel does. `sources` gets each pass's text."""

    def emit(region, graph, nodes):
        def run(*arguments):
            if is_fake(arguments[0]):
                return [x.contiguous() for x in region(*arguments)]
            program = verify(parse(programs(region)[0]), arguments)
            found = meaning(program, arguments, rounded=True, dtype=torch.float32)
            return [x.to(output.dtype).contiguous() for x, output in zip(found, program.outputs, strict=True)]

        call = graph.call_function(run, tuple(nodes))
        return [graph.call_function(operator.getitem, (call, at)) for at in range(len(region.outputs))]

    def visit(graph):
        places = cut(graph).places
        sources.append("".join(programs(place.region)[0] for place in places))
        replace(graph, {place: functools.partial(emit, place.region) for place in places})

    return Passes(function, visit=visit)


def errors(found, exact):
    return torch.stack([(x.double() - y).norm() / y.norm() for x, y in zip(found, exact, strict=True)])


@pytest.mark.parametrize(
    ("name", "forward", "backward", "curves"),
    [
        ("swiglu", "gemm gemm gemm", "gemm gemm", "silu sigmoid"),
        ("spelt gelu", "gemm gemm gemm", "gemm gemm", "sigmoid"),
        ("gelu", "gemm gemm gemm", "gemm gemm", "normal_cdf exp2"),
        ("rope", "tiles gemm gemm", "tiles tiles gemm", ""),
    ],
)
def test_a_layer_takes_few_blocks_and_is_as_exact_as_eager(name, forward, backward, curves):
    (function, shapes), sources = LAYERS[name], []
    found = step(fused(function, sources), draw(shapes, torch.bfloat16))
    assert [" ".join(re.findall(r"with (\w+)", text)) for text in sources] == [forward, backward]
    assert re.findall(r"\b(silu|sigmoid|tanh|normal_cdf|exp2?|gelu\w*)\(", "".join(sources)) == curves.split()
    eager, exact = (step(function, draw(shapes, dtype)) for dtype in (torch.bfloat16, torch.float64))
    assert (errors(found, exact) <= 1.5 * errors(eager, exact)).all()


def test_fp16_does_not_overflow_where_eager_does_not():
    function, shapes = LAYERS["swiglu"]

    def arguments():
        scales = [1, 1000, 1, 100, 0.01, 0.01, 1]  # the stream times the gain is beyond fp16
        return [
            (x.detach() * scale).requires_grad_() for x, scale in zip(draw(shapes, torch.half), scales, strict=True)
        ]

    for each in (function, fused(function, [])):
        assert all(x.isfinite().all() for x in step(each, arguments()))
