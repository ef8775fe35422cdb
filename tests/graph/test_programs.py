"""What the programs look like, and how they round."""

import pytest
import torch

from coda_agent.agent.rewriter import CannotRewrite, candidates
from coda_agent.compiler.estimate import Estimate
from coda_agent.evaluator.cases import Case as Inputs
from coda_agent.primitives import meaning, parse, verify
from coda_agent.primitives.comparison import check_rounding
from coda_agent.tasks import DISTRIBUTIONS, derive_shape, draw, exact, load_task, meta_arguments, parse_task
from tests.graph.cases import CASES, Case, weight


def run(source, arguments, **options):
    return meaning(verify(parse(source), arguments), arguments, **options)


def test_a_norm_between_products_becomes_two_blocks_with_the_scale_deferred():
    assert candidates(load_task("residual_norm_swiglu"))[0] == (
        "def kernel(attended, w_out, stream, gain, w_gate, w_up, eps):\n"
        "    with gemm(attended, w_out.T) as acc:\n"
        "        hidden = tile(stream) + acc\n"
        "        hidden_out = store(hidden)\n"
        "        scaled = store(hidden * per_column(gain))\n"
        "        mean_square = row_mean(hidden * hidden)\n"
        "    rstd = rsqrt(mean_square + eps)\n"
        "    with gemm(scaled, w_gate.T, w_up.T) as (gate, up):\n"
        "        r = per_row(rstd)\n"
        "        out = store(silu(gate * r) * (up * r))\n"
        "    return hidden_out, out\n"
    )


def test_fp16_is_normalized_before_the_product_so_that_it_does_not_overflow():
    task = parse_task(load_task("residual_norm_swiglu").text.replace("bf16", "fp16"), "half.yaml")
    attended, w_out, stream, gain, w_gate, w_up, eps = draw(task, derive_shape(task, "small"))
    arguments = attended, w_out, torch.full_like(stream, 300), torch.full_like(gain, 300), w_gate / 300, w_up / 300, eps
    for source in candidates(task):
        assert run(source, arguments, rounded=True)[1].isfinite().all()


@pytest.mark.parametrize(
    "case",
    [
        CASES["softmax too wide for the chip"],
        CASES["wide layer norm before a product"],
        CASES["rms norm spelt out between products"],
        Case(2, f"x; w: {weight('V, K')}", "F.layer_norm((x @ w.T).float() + 500, (len(w),)).to(x.dtype)"),
    ],
    ids=["softmax", "folded layer norm", "deferred scale", "digits that only fp32 holds"],
)
def test_stores_round_no_more_than_the_evaluator_allows(case):
    task = case.task()
    sources, sizes = candidates(task), derive_shape(task, "small")
    for inputs in (Inputs(task, sizes, 0, distribution) for distribution in DISTRIBUTIONS):
        for source in sources:
            (found,) = run(source, inputs.arguments, rounded=True)
            assert not check_rounding(found, inputs.expected[0]).report


@pytest.mark.parametrize("shift", [0, -100])
@pytest.mark.parametrize(
    "loss",
    [
        "F.kl_div(s.log_softmax(1), t.log_softmax(1), log_target=True, reduction='batchmean')",
        "(s.softmax(1) - t.softmax(1)).abs().sum(1)",
        "(F.normalize(s) - F.normalize(t)).square().sum(1)",
        "(s - s.mean(1, True) - (t - t.mean(1, True))).abs().amax(1)",
    ],
)
def test_like_branches_on_equal_inputs_cancel_exactly(loss, shift):
    inputs = f"x; w: {weight('V, K')}; y: bf16[M, H]; v: {weight('V, H')}; b: bf16[V]"
    task = Case(0, inputs, f"s, t = F.linear(x, w, b).float(), F.linear(y, v, b).float()\nreturn {loss}").task()
    x, w, _, _, b = draw(task, derive_shape(task, "small"))
    for source in candidates(task):
        assert not run(source, (x, w, x, w, b + shift), rounded=True, dtype=torch.float32)[0].any()


@pytest.mark.parametrize(
    ("dtype", "name"), [("half", "fp16"), ("float8_e4m3fn", "fp8_e4m3"), ("float8_e5m2", "fp8_e5m2")]
)
def test_a_cast_that_is_the_operator_is_kept(dtype, name):
    task = Case(1, "x; w", f"z = (x @ w.T).float()\nreturn z - z.to(torch.{dtype}).float()").task()
    assert f"acc - cast(acc, {name})" in candidates(task)[0]


@pytest.mark.parametrize(
    "body",
    [
        "z.softmax(1)",
        "z.log_softmax(0)",
        "z.softmax(1).to(x.dtype) @ w",
        "F.cross_entropy(z, labels, reduction='none')",
        "z.softmax(1).topk(2).values",
        "(z.softmax(1) * z.log_softmax(1)).sum(1)",
        "F.cross_entropy(z, labels, label_smoothing=0.1)",
        "z.log_softmax(1).mean(1)",
    ],
)
def test_a_softmax_of_a_wholly_masked_row_is_uniform(body):
    task = Case(
        0, "x; w; labels; hide: bool[M, N]", f"z = (x @ w.T).float().masked_fill(hide, -1e9)\nreturn {body}"
    ).task()
    *others, hide = draw(task, derive_shape(task, "small"))
    arguments = (*others, torch.ones_like(hide))
    for source in candidates(task):
        (found,) = run(source, arguments, rounded=True, dtype=torch.float32)
        torch.testing.assert_close(found.double(), exact(task, arguments)[0], rtol=2e-2, atol=2e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "case",
    [
        Case(0, "x; w", "z = x @ w.T\nreturn z.logsumexp(1), z.float().amax(1)"),
        Case(0, "x; w; b; r", "F.linear(x, w, b).relu() * r[:, None]", "gradients: [x, b, r]"),
    ],
    ids=["forward", "backward"],
)
def test_outputs_follow_the_dtypes_of_the_inputs(case, dtype):
    task = case.task()
    arguments = [x.to(dtype) for x in draw(task, derive_shape(task, "small"))]
    wanted = [dtype] * 3 if task.backward else [dtype, torch.float32]
    for source in candidates(task):
        assert [output.dtype for output in verify(parse(source), arguments).outputs] == wanted


def test_the_entropy_of_a_certain_outcome_has_no_gradient():
    body = "lp = (x @ w.T).float().log_softmax(1)\nreturn -(lp.exp() * lp).sum(1)"
    task = Case(0, f"x; w: {weight('V, K')}", body, "gradients: [x]").task()
    x, *others = draw(task, {"M": 5, "K": 9, "V": 7})
    source = candidates(task)[0]
    assert "row_expectation" in source
    assert not run(source, (x * 2**24, *others), rounded=True, dtype=torch.float32)[0].any()


def test_gradients_are_named_as_gradients():
    task = Case(0, "x; w; g", "F.layer_norm(x @ w.T, g.shape, g)", "gradients: [x]").task()
    for source in candidates(task):
        assert "d_product = store(" in source
        assert "grad_dot_g = row_sum(" in source


def test_a_distribution_is_read_without_its_checks_and_stores_no_logits():
    body = "z = (x @ w.T).float().masked_fill(b > 0, -math.inf)\n"
    body += "return torch.distributions.Categorical(logits=z, validate_args=True).entropy()"
    task = Case(1, f"x; w: {weight('V, K')}; b: bf16[V]", body).task()
    arguments, source = draw(task, derive_shape(task, "small")), candidates(task)[0]
    assert "store" not in source
    torch.testing.assert_close(run(source, arguments), exact(task, arguments))


def test_sequences_that_are_joined_end_to_end_are_stored_as_a_kernel_can():
    task = Case(4, "xs; w; ys: bf16[B, S, K]", "torch.cat([xs @ w.T, ys @ w.T], 1)").task()
    arguments = meta_arguments(task, task.shapes[0])
    for source in candidates(task):
        assert Estimate.uncompiled(verify(parse(source), arguments), arguments).us() > 0


def test_a_cast_to_narrow_integers_wraps_around():
    task = Case(1, "x; w", "n = (x @ w.T * 300).int()\nreturn n.to(torch.int8).float() + n.to(torch.uint8)").task()
    arguments = draw(task, derive_shape(task, "small"))
    torch.testing.assert_close(run(candidates(task)[0], arguments), exact(task, arguments))


def test_the_last_candidate_keeps_its_intermediates_in_fp32():
    best, cautious = candidates(CASES["softmax too wide for the chip"].task())
    assert "fp32" not in best
    assert "dtype=fp32" in cautious


def test_a_norm_between_products_is_offered_deferred_and_in_whole_rows():
    sources = candidates(CASES["rms norm spelt out between products"].task())
    assert {"per_row(rstd)" in source for source in sources if "tiles" not in source} == {True, False}


def test_products_that_only_share_an_input_are_offered_together_and_apart():
    together, apart = candidates(Case(1, "x; w; w2", "x @ w.T, x @ w2.T").task())
    assert (together.count("with gemm"), apart.count("with gemm")) == (1, 2)


def test_a_sum_of_a_bare_product_computes_no_product():
    assert "gemm" not in candidates(CASES["row sum with no product"].task())[0]


@pytest.mark.parametrize(
    "number",
    [
        "1 / (1 - alpha) ** beta",
        "math.sqrt(1 - alpha)",
        "alpha / math.sqrt(len(w))",
        "0.5 * x.shape[1] ** -0.5",
        "math.log(len(w)) * beta",
        "alpha / (len(w) - 1)",
        "1 - 1 / len(x)",
        "len(x) * len(w) + 3",
        "count / float(rank)",
        "zero + 1",
    ],
)
def test_arithmetic_done_in_python_holds_for_other_arguments(number):
    task = Case(1, "x; w; alpha; beta: 2.0; count: 32; rank: 16; zero: 0.0", f"x @ w.T * ({number})").task()
    arguments = (*draw(task, derive_shape(task, "small"))[:2], 0.77, 1.25, 5, 7, 0.5)
    torch.testing.assert_close(run(candidates(task)[0], arguments), exact(task, arguments))


def test_a_size_timed_at_one_may_grow():
    task = parse_task(CASES["scaled rows of an input"].task().text.replace("'M': 4096", "'M': 1"), "one.yaml")
    arguments = draw(task, {"M": 5, "N": 7, "K": 9})
    torch.testing.assert_close(run(candidates(task)[0], arguments), exact(task, arguments))


def test_one_program_serves_timed_shapes_whose_fixed_sizes_differ():
    body = "F.normalize((x @ wq.T).view(len(x), -1, len(g)), dim=-1) * g"
    text = Case(1, "x; wq; g: bf16[Dh]", body).task().text
    task = parse_task(text.replace("}]", "}, {M: 64, K: 64, Dh: 128, Hq: 1}]"), "two.yaml")
    source = candidates(task)[0]
    for head, heads in ((64, 4), (128, 1)):
        arguments = draw(task, {"M": 5, "K": 9, "Dh": head, "Hq": heads})
        torch.testing.assert_close(run(source, arguments), exact(task, arguments))


def test_a_value_that_is_used_twice_at_every_step_does_not_blow_up():
    body = "z = x\nfor _ in range(30):\n    z = (z + z) / 3\nz = z @ w.T\nfor _ in range(30):\n    z = z + z\n"
    task = Case(1, "x; w", body + "z = z.sum(1)\nfor _ in range(30):\n    z = z - z * z\nreturn z").task()
    assert len(candidates(task)[0].splitlines()) < 120


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("(x @ w.T).sort(1).values", "`sort`"),
        ("(x @ w.T).cumsum(1)", "`cumsum`"),
        ("F.dropout(x @ w.T, 0.5)", "which is random"),
        ("z = x @ w.T\nreturn z[z > 0]", "indexing by a mask"),
        ("x @ w.T * x.max().item()", r"`\.item\(\)`"),
        ("(x @ w.T).double()", "cannot return torch.float64"),
        ("x @ w.T * math.gamma(len(w) / 1024)", "no formula"),
        ("sum(part.relu().sum(1) for part in (x @ w.T).split(64, 1))", "`split` whose count depends on `N`.*reshape"),
    ],
)
def test_a_refusal_names_what_stands_in_the_way(body, cause):
    with pytest.raises(CannotRewrite, match=cause):
        candidates(Case(0, "x; w", body).task())
