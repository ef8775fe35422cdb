"""Property tests: any well-typed program, on any shapes and strides, computes its PyTorch meaning."""

import pytest

from coda_agent.compiler import Target
from coda_agent.compiler.lowering import candidate_plans
from coda_agent.primitives import parse, verify
from tests.compiler.cases import assert_matches_meaning
from tests.compiler.plans import every_hopper_plan
from tests.compiler.programs import MixedProgram, RandomProgram

H100 = Target.named("sm_90")


def drawn(plain, mixed):
    return [(RandomProgram, seed) for seed in plain] + [(MixedProgram, seed) for seed in mixed]


@pytest.mark.parametrize(("kind", "seed"), drawn(range(40), range(20)))
def test_in_the_interpreter(kind, seed):
    program = kind(seed, largest=150)
    assert_matches_meaning(program.source, program.arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "seed"), drawn(range(100, 130), range(100, 110)))
def test_on_the_portable_back_end(kind, seed):
    program = kind(seed, "cuda", largest=600)
    assert_matches_meaning(program.source, program.arguments, "portable")


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(1000, 1200))
def test_on_the_hopper_back_end(seed):
    program = RandomProgram(seed, "cuda", aligned=True, largest=2600 if seed % 4 == 0 else 600)
    plans = dict(enumerate(map(program.random.choice, every_hopper_plan(program.source, program.arguments))))
    executable = assert_matches_meaning(program.source, program.arguments, plans=plans)
    assert {launch.backend for launch in executable.launches if launch.kind == "gemm"} == {"hopper"}


@pytest.mark.hopper
@pytest.mark.parametrize("seed", range(1000, 1040))
def test_mixed_features_on_a_hopper_gpu(seed):
    program = MixedProgram(seed, "cuda", aligned=True, largest=2600 if seed % 4 == 0 else 600)
    candidates = candidate_plans(verify(parse(program.source), program.arguments), program.arguments, H100)
    plans = dict(enumerate(map(program.random.choice, candidates)))
    assert_matches_meaning(program.source, program.arguments, plans=plans)
