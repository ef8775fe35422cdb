import pytest

from coda_agent.agent.rewriter import candidates
from tests.graph.cases import Case

SPELT = "z = x @ w.T\nreturn 0.5 * z * (1 + torch.tanh(0.7978845608 * z * (1 + {} * z * z)))"


@pytest.mark.parametrize(
    ("body", "primitive", "is_used"),
    [
        (SPELT.format(0.044715), "gelu_tanh(", True),
        (SPELT.format(0.0447), "gelu_tanh(", False),
        ("z = x @ w.T\nreturn z * (1 + torch.erf(z / 2**0.5)) / 2", "gelu(", True),
        ("z = x @ w.T\nreturn z / (1 + torch.exp(-z))", "silu(", True),
        ("z = x @ w.T\nreturn z / (1 + torch.exp(-z.clamp(max=20)))", "silu(", False),
        ("z = x @ w.T\nreturn z / (1 + torch.exp(-z) + torch.exp(z - 40))", "silu(", False),
        ("z = x @ w.T\nreturn z / (F.silu(z) + 1e-12)", "1e-12", True),
        ("z = x @ w.T\nreturn F.silu(z) + torch.exp(-((z - 8) ** 2) * 8)", "exp(", True),
    ],
    ids=["tanh", "another constant", "erf", "exp", "a clamp", "alike only near zero", "an eps stays", "a bump stays"],
)
def test_an_activation_that_is_spelt_out_becomes_its_primitive(body, primitive, is_used):
    assert (primitive in candidates(Case(1, "x; w", body).task())[0]) == is_used
