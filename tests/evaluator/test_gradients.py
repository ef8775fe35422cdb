import pytest

from coda_agent.evaluator.gradients import other_gradients
from coda_agent.evaluator.suite import Suite
from coda_agent.primitives import parse, verify
from tests.evaluator.examples import program, task


@pytest.mark.parametrize(
    ("reference", "others"),
    [
        ("z = a @ w.T + bias; top = z.amax().detach(); return z - top + top", ()),
        ("return a @ w.detach().T + bias", ("w",)),
        ("return a @ w.T + torch.tensor(bias.tolist())", ("bias",)),
        ("z = a @ w.T + bias; return torch.where(z > 20, z.detach(), z)", ("a", "w", "bias")),
    ],
)
def test_a_winners_verdict_lists_the_inputs_whose_gradients_are_not_the_references(reference, others):
    case = task(reference, {"bias": "fp32[N]"}, dtype="fp32")
    syntax = parse(program("y = store(acc + per_column(bias))", extra=["bias"]))
    assert other_gradients(case, Suite(case, 0).small, lambda sizes: verify(syntax, case.placeholders(sizes))) == others
