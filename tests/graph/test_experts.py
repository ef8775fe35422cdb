import pytest

from coda_agent.agent.rewriter import CannotRewrite, candidates
from coda_agent.tasks import builtin_solution, load_task
from tests.graph.expert_cases import CASES, Case
from tests.graph.test_candidates import assert_all_are_right, blocks


@pytest.mark.parametrize("name", CASES)
def test_a_layer_of_experts_is_routed_however_it_is_written(name):
    task = CASES[name].task()
    sources = candidates(task)
    assert "experts=ids" in sources[0]
    assert blocks(task, sources[0]) == CASES[name].blocks
    assert_all_are_right(task, sources)


def test_a_loop_over_experts_becomes_two_routed_products_and_a_combine():
    best, cautious = candidates(load_task("moe_int4"))
    assert best == builtin_solution("moe_int4")
    assert "results = store(acc, dtype=fp32)" in cautious


def looping(result, ids="ids"):
    body = "out = x.new_zeros(len(x), w.shape[1])\nfor e in range(len(w)):\n    t = torch.where(ids == e)[0]\n"
    return Case(0, f"x; {ids}; w", f"{body}    out[t] += {result}\nreturn out")


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        (looping("x[t] @ w[e].T * (e + 1)"), "every expert to do the same"),
        (looping("(x[t] - x[t].mean(0)) @ w[e].T"), "depends on it in another way"),
        (looping("x[t] @ w[e].tanh().T"), "this use of `w`"),
        (looping("x[t] @ w[e].T", 'ids: {type: "int64[T, k]", values: {below: E}}'), "declare `values: {experts: E}`"),
        (looping("x[t] @ w[e].T", 'ids: {type: "int64[T, k]", values: {below: E, ignore: -1}}'), "cannot ignore an id"),
        (Case(0, "x; w", "return w[(x @ w[:, 0].T).topk(2).indices]", ""), "make their ids an input"),
    ],
    ids=["by number", "across rows", "computed weight", "repeated ids", "ignored ids", "a router"],
)
def test_a_refusal_names_what_no_routed_product_can_do(case, cause):
    with pytest.raises(CannotRewrite, match=cause):
        candidates(case.task())
