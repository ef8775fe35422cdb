"""A seeded sample of the mutation study."""

import random

import pytest

from benchmarks.mutants import Study
from coda_agent.tasks import builtin_names


@pytest.mark.parametrize("name", builtin_names())
def test_a_planted_mistake_is_rejected_unless_it_changes_nothing(name):
    study = Study(name)
    mutants = study.program_mutants()
    outcomes = [study.try_program(mutant) for mutant in random.Random(name).sample(mutants, min(3, len(mutants)))]
    assert [outcome for outcome in outcomes if not outcome.caught_by and not outcome.harmless] == []
    assert "algebra" in {outcome.caught_by for outcome in outcomes}


def test_faults_in_a_generated_kernel_are_caught_and_blamed_on_the_lowering():
    study = Study("gemm_residual_rmsnorm")
    outcomes = [study.try_kernel(mutant) for mutant in study.kernel_mutants()]
    assert len({outcome.mutant.kind for outcome in outcomes if outcome.caught_by == "lowering"}) == 4
    assert all(outcome.caught_by == "lowering" or outcome.harmless for outcome in outcomes)


@pytest.mark.parametrize(("name", "seed"), [("residual_norm_swiglu", 21), ("gemm_z_loss", 22), ("lora", 23)])
def test_a_correct_program_is_accepted_on_other_seeds(name, seed):
    assert max(Study(name).closest(seed).values()) < 1


def test_no_harmful_fault_survives_in_a_kernel_whose_only_output_is_a_scalar():
    study = Study("gemm_z_loss")
    outcomes = list(map(study.try_kernel, study.kernel_mutants()))
    assert sum(bool(outcome.caught_by) for outcome in outcomes) >= 6
    assert all(outcome.caught_by or outcome.harmless for outcome in outcomes)
