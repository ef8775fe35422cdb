import pytest

from coda_agent.errors import InputError
from coda_agent.tasks.lint import lint, require_sound
from tests.tasks.samples import make_task, weight

INPUTS = {"x": "bf16[M, K]", "w": weight("N, K"), "eps": 1e-6}


def task_of(body, extra=""):
    return make_task(INPUTS, f"z = x @ w.T + eps\n{body}", "{M: 512, N: 1000, K: 512}", extra)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return F.dropout(z, 0.1)", "different results.*values: seed"),
        ("return z + 1e-3 * torch.randn_like(z)", "different results"),
        ("return z * 0", "a constant would pass"),
        ("return z.softmax(-1).sum(-1)", "a constant would pass"),
        ("return F.layer_norm(z, z.shape[1:]).mean(-1)", "a constant would pass"),
        ("return z.clamp(min=1).clamp(max=0) + torch.arange(z.shape[1])", "a constant would pass"),
    ],
)
def test_a_random_or_constant_reference_is_refused(body, cause):
    with pytest.raises(InputError, match=f"sample.yaml:7: .*{cause}"):
        require_sound(task_of(body))


@pytest.mark.parametrize(
    ("body", "kinds"),
    [
        ("return z", []),
        ("return F.dropout(z, 0.1, training=False)", []),
        ("return z * 1e-6", []),
        ("return F.relu(z - 20)", []),
        ("return x * 2", ["unused"]),
        ("return z.log()", ["not_finite"]),
        ("return z, z - z", ["constant_output"]),
        ("return z, x.clone()", ["identity"]),
        ("x.mul_(2)\nreturn z", ["mutation"]),
    ],
)
def test_lesser_doubts_are_warnings(body, kinds):
    assert [finding.kind for finding in require_sound(task_of(body))] == kinds


def test_an_unused_input_is_named():
    findings = lint(make_task(INPUTS, "return x + 1", "{M: 64, N: 64, K: 64}"))
    assert ["`w`" in findings[0].message, "`eps`" in findings[1].message] == [True, True]


@pytest.mark.parametrize(("result", "kinds"), [("F.linear(x, w)", []), ("2 * F.linear(x, w)", ["baseline"])])
def test_a_baseline_must_compute_what_the_reference_does(result, kinds):
    task = task_of("return z", f"baseline: |\n  def baseline(x, w, eps):\n      return {result}\n")
    assert [finding.kind for finding in lint(task)] == kinds
    assert list(task.rivals(())) == ["reference", "baseline"]


def test_a_reference_that_fails_only_at_a_timed_shape_is_caught():
    with pytest.raises(InputError, match=r"sample.yaml:9: .*timed shape M=512"):
        lint(task_of("return z.view(len(z), -1, 16)"))


@pytest.mark.parametrize(("zero", "hinted"), [(0.0, []), (0, [True])])
def test_an_input_behind_a_zero_is_used_unless_the_zero_is_an_integer(zero, hinted):
    task = make_task(INPUTS | {"c": "bf16[M, N]", "eps": zero}, "return x @ w.T + eps * c", "{M: 512, N: 64, K: 64}")
    assert ["write 0.0" in finding.message for finding in lint(task)] == hinted


def test_a_mask_of_huge_values_does_not_make_a_reference_constant():
    assert lint(task_of("return z.masked_fill(torch.ones_like(z, dtype=torch.bool).triu(1), -1e9)")) == []
