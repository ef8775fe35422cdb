import pytest

from coda_agent.evaluator.suite import Suite
from coda_agent.tasks import shapes
from tests.evaluator.examples import outcome, program, task

SHAPE = "{M: 128, N: 128, K: 128}"
ALL = ("bf16", "fp16", "fp32")
NORM = "z = (a @ w.T).float()\nreturn (F.rms_norm(z, z.shape[1:], eps=1e-6) * gain).to(a.dtype)"
DEFERRED = """h = store({})
squares = row_mean(acc * acc)
^r = rsqrt(squares + 1e-6)
^with tiles(h) as t:
y = store({} * per_row(r))"""


@pytest.mark.parametrize(
    ("reference", "block", "extra", "right"),
    [
        ("return F.relu(a @ w.T)", "y = store(relu(acc))", {}, {"a": ALL, "w": ALL}),
        ("return F.relu(a @ w.T)", "y = store(relu(acc), dtype=bf16)", {}, {"a": ("bf16",), "w": ("bf16",)}),
        (
            "return a @ w.T * r",
            "y = store(acc * r, dtype=fp32)",
            {"r": "fp32[1]"},
            {"a": ALL, "w": ALL, "r": ("fp32",)},
        ),
    ],
    ids=["any", "a fixed output dtype", "an input of another dtype"],
)
def test_a_confirmation_lists_the_dtypes_in_which_a_program_is_right(reference, block, extra, right):
    suite = Suite(task(reference, extra, shapes=SHAPE), seed=0, thorough=True)
    vars(suite)["ragged"] = suite.small[:1]
    assert outcome(suite, program(block, extra=extra)).dtypes == right


def test_in_fp16_a_gain_may_not_be_applied_before_the_norm_that_keeps_its_product_in_range():
    suite = Suite(task(NORM, {"gain": '{type: "fp16[N]", values: positive}'}, "fp16", SHAPE), seed=0)

    def failure(stored, loaded):
        source = program(DEFERRED.format(stored, loaded), extra=["gain"]).replace("        ^", "    ")
        return outcome(suite, source).failure

    assert failure("acc", "t * per_column(gain)") is None
    assert "overflows" in failure("acc * per_column(gain)", "t").message


def test_no_shape_is_sought_for_dtypes_that_the_reference_refuses(monkeypatch):
    extra = {"r": "fp32[M, N]"}
    suite = Suite(task("return torch.lerp((a @ w.T).float(), r, 0.5)", extra, shapes=SHAPE), seed=0, thorough=True)
    vars(suite)["ragged"] = suite.small[:1]
    monkeypatch.setattr(shapes, "_repaired", lambda *_: pytest.fail("a search for another shape"))
    verdict = outcome(suite, program("y = store((acc + tile(r)) / 2, dtype=fp32)", extra=extra))
    assert verdict.dtypes == {"a": ALL, "w": ALL, "r": ("fp32",)}
