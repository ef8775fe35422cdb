"""Random programs: autograd on the meaning agrees with differences of it, and a derived program with autograd."""

import pytest
import torch

from coda_agent.graph.derivatives import derive, tables
from coda_agent.primitives import meaning, parse, verify
from coda_agent.primitives.differentiable import gradients, result_views
from coda_agent.primitives.ir import described
from coda_agent.primitives.saving import places, saving, worth_saving
from coda_agent.quantized.tensor import dequantized
from tests.compiler.programs import MixedProgram, RandomProgram


def drawn(kind, seed):
    """Its arguments in fp64, and off the grid of 16 bits, where there would be ties."""
    random, generator = kind(seed, largest=12), torch.Generator().manual_seed(seed)
    arguments = dequantized(random.arguments)
    program = verify(parse(random.source), arguments)

    def noise(shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    floats = [at for at, x in enumerate(arguments) if torch.is_tensor(x) and x.is_floating_point()]
    wide = [x + noise(x.shape) / 64 if at in floats else x for at, x in enumerate(arguments)]
    upstream = {at: noise(y.shape) for at, y in enumerate(result_views(program)) if y.dtype.is_floating_point}
    return random.source, program, list(map(described, arguments)), wide, floats, upstream, noise


@pytest.mark.parametrize("kind", [RandomProgram, MixedProgram])
@pytest.mark.parametrize("seed", range(15))
def test_autograd_agrees_with_differences_of_the_meaning(kind, seed):
    _, program, _, arguments, floats, upstream, noise = drawn(kind, seed)
    upstream = {at: d for at, d in upstream.items() if at < len(program.outputs)}
    direction = {at: noise(arguments[at].shape) for at in floats}

    def loss(step):
        outputs = meaning(program, [x + step * direction[at] if at in floats else x for at, x in enumerate(arguments)])
        return sum(float((outputs[at] * d).sum()) for at, d in upstream.items())

    found = gradients(program, arguments, floats, upstream, worth_saving(program))[0]
    slope = sum(float((gradient * direction[at]).sum()) for at, gradient in zip(floats, found, strict=True))
    assert slope == pytest.approx((loss(1e-8) - loss(-1e-8)) / 2e-8, rel=1e-4, abs=1e-4)


def assert_derived_as_autograd(kind, seed):
    source, program, shapes, arguments, floats, upstream, _ = drawn(kind, seed)
    wanted = [at for at in floats if at not in tables(program, at_positions=True)]
    derivative = derive(source, shapes, wanted, list(upstream), worth_saving(program))
    outputs = meaning(saving(program, derivative.saved), arguments)
    further = [*(outputs[at] for at in places(program, derivative.saved)), *upstream.values()]
    backward = verify(parse(derivative.source), [*shapes, *derivative.further_arguments(program)])
    found = meaning(backward, [*arguments, *further])
    torch.testing.assert_close(found, gradients(program, arguments, wanted, upstream)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("kind", "seed"), [*((RandomProgram, seed) for seed in (8, 9, 10)), (MixedProgram, 5)])
def test_a_derived_program_agrees_with_autograd(kind, seed):
    assert_derived_as_autograd(kind, seed)
