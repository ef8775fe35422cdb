"""Either index of a near tie is right, and no other."""

from dataclasses import dataclass, field
from functools import cache

import pytest
import torch

from coda_agent.evaluator.cases import Case
from coda_agent.evaluator.checks import Rejected, check_kernels, check_precision, check_ties, results_of
from coda_agent.evaluator.judge import Judge
from coda_agent.evaluator.suite import Suite
from coda_agent.primitives import parse, verify
from coda_agent.tasks import meta_arguments, parse_task
from tests.evaluator.examples import outcome, program, task

LABELS = {"labels": '{type: "int64[M]", values: {below: N}}'}
MANY = {"M": 1500, "N": 96, "K": 16}


@dataclass(frozen=True)
class Choice:
    """`reference` has `z = a @ w.T`. `block` has `{z}` for the values that it orders."""

    reference: str
    block: str
    returns: str = "i"
    extra: dict = field(default_factory=dict)

    def task(self):
        return task(f"z = a @ w.T\n{self.reference}", self.extra, shapes="{M: 128, N: 128, K: 128}")

    def source(self, z="acc"):
        return program(self.block.format(z=z), self.returns, self.extra).replace("        ^", "    ")


CHOICES = {
    "argmax": Choice("return z.argmax(1)", "i = row_argmax({z})"),
    "argmin": Choice("return z.min(1).indices.int()", "i = row_argmin({z})", "cast(i, int32)"),
    "least 4 of columns": Choice("return z.topk(4, 0, largest=False)[1]", "v, i = column_topk({z}, 4, False)", "i.T"),
    "argmax of a softmax": Choice("return z.float().softmax(1).argmax(1)", "i = row_argmax({z})"),
    "top 4": Choice("v, i = z.float().topk(4)\nreturn v, i", "v, i = row_topk({z}, 4)", "v, i"),
    "a sort, cut short": Choice("return z.argsort(1, descending=True)[:, :3]", "v, i = row_topk({z}, 3)"),
    "a router": Choice(
        "p, i = z.float().softmax(1).topk(4)\nreturn p / p.sum(1, keepdim=True), i",
        "v, i = row_topk({z}, 4)\n^with tiles(v) as t:\nm, s = row_max(t), row_sumexp(t)\n"
        "^with tiles(v) as t:\np = store(exp(t - per_row(m)) / per_row(s))",
        "p, i",
    ),
    "a gathered value": Choice(
        "return c.gather(1, z.argmax(1, keepdim=True))[:, 0].float()",
        "i = row_argmax({z})\n^with tiles(c) as t:\ny = row_sum(where(column_index() == per_row(i), t, 0.0))",
        "y",
        {"c": "bf16[M, N]"},
    ),
    "an accuracy": Choice(
        "return (z.argmax(1) % 2 == labels % 2).float().mean()",
        "i = row_argmax({z})",
        "mean(i % 2 == labels % 2)",
        LABELS,
    ),
    "a one-hot, and its counts": Choice(
        "hot = F.one_hot(z.argmax(1), z.shape[1])\nreturn hot.to(a.dtype), hot.sum(0)",
        "i = row_argmax({z})\n^with gemm(a, w.T) as acc:\nhot = where(column_index() == per_row(i), 1.0, 0.0)\n"
        "y, n = store(hot), column_sum(hot)",
        "y, cast(n, int64)",
    ),
    "a comparison": Choice(
        "return torch.where(z > 0.5, 1.0, -1.0)", "i = store(where({z} > 0.5, 1.0, -1.0), dtype=fp32)"
    ),
}


@cache
def suite(name):
    return Suite(CHOICES[name].task(), seed=0)


@cache
def many_rows(name):
    return Case(suite(name).task, MANY, seed=0)


class Kernels:
    """They compute one program's meaning in fp32, edited, and claim to be those of `source`."""

    launches = ()

    def __init__(self, case, source, computed=None, edit=lambda *results: results):
        arguments = meta_arguments(case.task, case.sizes)
        self.program, computed = (verify(parse(text), arguments) for text in (source, computed or source))
        results = results_of(computed, case, rounded=True, dtype=torch.float32)
        self.results = edit(*(x.to(view.dtype) for x, view in zip(results, computed.outputs, strict=True)))

    def run(self, arguments, allocate):
        return self.results


@pytest.mark.parametrize("name", CHOICES)
def test_what_follows_from_either_side_of_a_near_tie_is_right(name):
    case = many_rows(name)
    kernels = Kernels(case, CHOICES[name].source("cast(acc, bf16)"))
    assert (kernels.results[-1] != case.exact[-1]).any()
    assert check_kernels(kernels, case)["rounding"] <= 1


def test_large_logits_that_round_to_a_tie_may_swap_two_leading_probabilities():
    case = Case(suite("a router").task, {"M": 968, "K": 696, "N": 936}, 1, "outliers")
    assert check_kernels(Kernels(case, CHOICES["a router"].source("cast(acc, bf16)")), case)["rounding"] <= 1


@pytest.mark.parametrize("name", ["argmax", "a router", "a gathered value"])
def test_values_that_are_rounded_too_coarsely_to_be_ordered_are_the_authors_fault(name):
    case = many_rows(name)
    with pytest.raises(Rejected) as raised:
        check_kernels(Kernels(case, CHOICES[name].source("cast(acc + 100, bf16) - 100")), case)
    assert (raised.value.failure.kind, raised.value.failure.ours) == ("rounding", False)


def in_one_row(name, near, change):
    """Changes the indices of the row whose two largest values are the nearest, or the furthest apart."""
    case = many_rows(name)
    top = (case.arguments[0].double() @ case.arguments[1].double().T).topk(2)
    gaps = top.values[:, 0] - top.values[:, 1]
    row = gaps.argmin() if near else gaps.argmax()

    def edit(*results):
        results[-1][row] = change(results[-1][row].clone(), top.indices[row, 1])
        return results

    return Kernels(case, CHOICES[name].source(), edit=edit), case


@pytest.mark.parametrize(
    ("name", "change"), [("argmax", lambda i, second: second), ("top 4", lambda i, second: i[[1, 0, 2, 3]])]
)
def test_the_runner_up_of_a_near_tie_is_right(name, change):
    kernels, case = in_one_row(name, True, change)
    assert not any(reading.report for reading in check_precision(kernels.program, case, kernels.results).values())


def test_kernels_may_not_order_values_more_coarsely_than_their_program_does():
    case, choice = many_rows("argmax"), CHOICES["argmax"]
    assert check_kernels(Kernels(case, choice.source(), choice.source("acc + 1e-5 * sin(1e4 * acc)")), case)
    with pytest.raises(Rejected, match="differs from the program's meaning"):
        check_kernels(Kernels(case, choice.source(), choice.source("cast(acc, bf16)")), case)


@pytest.mark.parametrize(
    ("name", "near", "change"),
    [
        ("argmax", True, lambda i, second: i + 1),
        ("argmax", True, lambda i, second: i - MANY["N"]),
        ("argmax", False, lambda i, second: second),
        ("top 4", True, lambda i, second: i[[0, 0, 2, 3]]),
        ("top 4", False, lambda i, second: i[[1, 0, 2, 3]]),
    ],
    ids=["off by one", "negative", "the runner-up of no tie", "repeated at a near tie", "unsorted"],
)
def test_one_wrong_index_among_thousands_is_found(name, near, change):
    with pytest.raises(Rejected, match="elements are off") as raised:
        check_kernels(*in_one_row(name, near, change))
    assert raised.value.failure.ours


def test_kernels_must_take_the_first_of_exact_ties():
    (probe,), choice = suite("argmax").probes.tied(MANY), CHOICES["argmax"]
    check_ties(Kernels(probe, choice.source()), probe)
    with pytest.raises(Rejected, match="ties"):
        check_ties(Kernels(probe, choice.source(), edit=lambda i: [i.where(i == 0, i + 5)]), probe)


LAST = "acc + 1e-9 * column_index()"


@pytest.mark.parametrize(
    ("name", "right", "wrong"),
    [
        ("argmax", ["2 * acc"], [LAST, "-acc", "acc * (1 + 0.001 * column_index())"]),
        ("argmax of a softmax", [], []),
        ("top 4", [], ["abs(acc)"]),
        ("a router", [], ["1.02 * acc"]),
        ("a gathered value", [], [LAST]),
        ("an accuracy", [], ["-acc"]),
    ],
)
def test_a_program_must_order_the_values_that_the_reference_does(name, right, wrong):
    for z in ["acc", *right]:
        assert outcome(suite(name), CHOICES[name].source(z)).failure is None
    for z in wrong:
        failure = outcome(suite(name), CHOICES[name].source(z)).failure
        assert failure.kind == "algebra" and "Of equal values" in failure.message, z


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["argmax", "a router", "a gathered value", "a one-hot, and its counts"])
def test_near_ties_are_accepted_at_a_timed_shape(name):
    text = suite(name).task.text.replace("128, N: 128, K: 128", "16384, N: 512, K: 512")
    assert Judge(parse_task(text, name)).submit(CHOICES[name].source("cast(acc, bf16)")).failure is None


@pytest.mark.parametrize("rows", [8, 1])
def test_a_mistake_that_turns_few_choices_is_found_though_the_task_has_few_rows(rows):
    bias = {"b": '{type: "bf16[N]", values: {mean: 0, std: 0.1}}'}
    greedy = Suite(task("return (a @ w.T + b).argmax(1)", bias, shapes=f"{{M: {rows}, N: 128, K: 128}}"), seed=0)
    scale = 0.99 if rows > 1 else 0.5
    assert (
        outcome(greedy, program(f"y = row_argmax(acc + {scale} * per_column(b))", extra=bias)).failure.kind == "algebra"
    )


def test_a_temperature_at_which_the_reference_orders_nans_is_outside_its_domain():
    extra = {"noise": '{type: "fp32[M, N]", values: positive}', "t": 0.8}
    sampling = task("return (((a @ w.T).float() / t).softmax(1) / noise).argmax(1)", extra)
    assert outcome(sampling, program("y = row_argmax(acc / t - log(tile(noise)))", extra=extra)).failure is None


HOT = """v, i = row_topk({z}, 2)
^with gemm(a, w.T) as acc:
y = store(where((column_index() == per_row(i[:, 0])) | (column_index() == per_row(i[:, 1])), 1.0, 0.0))"""


@pytest.mark.parametrize("squash", ["softmax(1)", "sigmoid()"])
def test_a_router_that_hides_its_indices_may_order_the_logits_though_its_scores_saturate(squash):
    router = Choice(f"return F.one_hot(z.float().{squash}.topk(2)[1], len(w)).sum(1).to(a.dtype)", HOT, "y")
    routers = Suite(router.task(), seed=0)
    assert outcome(routers, router.source()).failure is None
    assert outcome(routers, router.source("acc + 0.01 * sin(column_index())")).failure.kind == "algebra"


def test_kernels_may_take_the_first_of_values_that_tie_only_in_their_own_arithmetic():
    router = Choice(
        "return F.one_hot(z.float().sigmoid().topk(2)[1], len(w)).sum(1)", HOT.replace("0))", "0), int64)"), "y"
    )
    case = Case(router.task(), {"M": 200, "N": 96, "K": 16}, 0, "large")
    kernels = Kernels(case, router.source("acc"), router.source("0.5 + 0.5 * tanh(acc / 2)"))
    assert (kernels.results[0] != case.exact[0]).any()
    assert not check_precision(kernels.program, case, kernels.results)[0].report


def test_a_top_k_that_may_have_any_order_counts_as_sorted():
    unsorted = Choice("return z.float().topk(8, sorted=False).values", "v, i = row_topk({z}, 8)", "v")
    case = Case(unsorted.task(), MANY, seed=0)
    assert (case.exact[0].diff() <= 0).all() and case.spread[0].max() < 0.1
    assert outcome(unsorted.task(), unsorted.source()).failure is None
