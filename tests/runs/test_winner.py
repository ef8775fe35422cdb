import contextlib
import copy

import pytest
import torch

import coda_agent
from coda_agent.errors import GuardError, InputError
from coda_agent.evaluator.dtypes import right_dtypes
from coda_agent.primitives import parse
from coda_agent.primitives.verifier import check_assertions
from coda_agent.tasks import builtin_names, builtin_solution, load_task, meta_arguments
from coda_agent.tasks.guards import guards
from coda_agent.tasks.shapes import small_shape
from tests.evaluator.examples import program, task
from tests.runs.test_export import Approving, exported, solved_run
from tests.tasks.samples import make_task

SCALED = task(
    "return a @ w.T / math.sqrt(a.shape[1]) + bias",
    {"bias": "fp32[N]"},
    dtype="fp32",
    shapes="{M: 512, N: 256, K: 64}",
    more="fixed: [K]\nmultiple_of: {N: 4}",
)


def scaled(factor):
    return program(f"y = store(acc * {factor} + per_column(bias))", extra=["bias"])


def ones(a=(3, 64), w=(8, 64), bias=(8,)):
    return torch.ones(a), torch.ones(w), torch.ones(bias)


@pytest.fixture(params=["load", "best.py", "export"])
def winner(request, tmp_path, monkeypatch):
    def build(source, unpinned, task=SCALED, **more):
        verdict = Approving().submit(source).model_copy(update={"unpinned": unpinned, **more})
        monkeypatch.setattr(Approving, "confirm", lambda self, source: verdict)
        run = solved_run(tmp_path / "run", task, source)
        if request.param == "export":
            return exported(tmp_path, run)
        return copy.deepcopy(coda_agent.load(run if request.param == "load" else run / "best.py"))

    return build


@pytest.mark.parametrize("unpinned", [(), None])
def test_a_winner_refuses_inputs_that_its_task_does_not_declare(winner, unpinned):
    kernel = winner(scaled(0.125), unpinned)
    assert kernel(*ones()).unique().tolist() == [9]
    for shapes, cause in [
        ({"a": (3, 256), "w": (8, 256)}, r"only where K is 64, but `a.shape\[1\]` is 256"),
        ({"bias": (4,)}, r"`bias` must have N in dimension 0, but `bias.shape\[0\]` is 4 and `w.shape\[0\]` is 8"),
        ({"a": (2, 3, 64)}, "`a` must have 2 dimensions, but `a.ndim` is 3"),
        ({"w": (6, 64), "bias": (6,)}, "N must be a multiple of 4"),
    ]:
        with pytest.raises(GuardError, match=cause):
            kernel(*ones(**shapes))
    assert kernel(*ones(a=(0, 64))).shape == (0, 8)


@pytest.mark.parametrize("unpinned", [("K",), None])
def test_a_winner_that_follows_a_fixed_size_takes_other_values_of_it(winner, unpinned):
    kernel = winner(scaled("rsqrt(a.shape[1])"), unpinned)
    assert kernel(*ones(a=(3, 256), w=(8, 256))).unique().tolist() == [17]


@pytest.fixture(scope="module")
def deferred_norm():
    norm, source = load_task("residual_norm_swiglu"), builtin_solution("residual_norm_swiglu")
    return norm, source, right_dtypes(parse(source), norm, 0, torch.device("cpu"), lambda: None)


@pytest.mark.parametrize("recorded", [True, False], ids=["as confirmed", "by an older checker"])
def test_a_winner_that_defers_a_norm_refuses_fp16_and_takes_fp32(winner, deferred_norm, recorded):
    norm, source, dtypes = deferred_norm
    kernel = winner(source, (), norm, passes=2, dtypes=dtypes if recorded else None)
    shapes = [(2, 8), (8, 8), (2, 8), (8,), (8, 8), (8, 8)]
    arguments = [torch.full(shape, value) for shape, value in zip(shapes, (0, 0, 300, 300, 1e-3, 1e-3), strict=True)]
    torch.testing.assert_close(
        kernel(*(x.float() for x in arguments), 1e-6), norm.reference(*(x.float() for x in arguments), 1e-6)
    )
    with pytest.raises(GuardError, match="only where `attended` is bf16 or fp32"):
        kernel(*(x.half() for x in arguments), 1e-6)


def test_an_input_may_have_the_name_of_a_dtype():
    text = guards(make_task({"bf16": "bf16[M]"}, "return 2 * bf16", {"M": 8}), dtypes={"bf16": ["bf16"]})
    check_assertions(parse(text), [torch.empty(8, dtype=torch.bfloat16)])
    with pytest.raises(GuardError, match="only where `bf16` is bf16"):
        check_assertions(parse(text), [torch.empty(8)])


def test_a_number_in_place_of_a_tensor_is_refused_in_the_callers_terms():
    text = guards(make_task({"x": "bf16[M]"}, "return 2 * x", {"M": 8}))
    with pytest.raises(InputError, match=r"`x` is the number 7.*declares a tensor"):
        check_assertions(parse(text), [7])


def test_a_call_with_too_few_arguments_is_told_the_parameters():
    text = guards(make_task({"x": "bf16[M]", "y": "bf16[M]"}, "return x * y", {"M": 8}))
    with pytest.raises(InputError, match=r"takes \(x, y\), and was given 1"):
        check_assertions(parse(text), [torch.empty(8)])


def test_a_backward_winner_refuses_a_saved_output_or_an_upstream_gradient_of_another_shape(tmp_path):
    inputs, more = {"x": "fp32[M, N]"}, "gradients: [x]\nsaved: [1]"
    backward = make_task(inputs, "return (2 * x).sum(0), x.sum()", {"M": 8, "N": 16}, more)
    source = (
        "def kernel(x, total, d):\n    with tiles(x) as t:\n        y = store(t * 0 + 2 * per_column(d))\n    return y"
    )
    kernel = coda_agent.load(solved_run(tmp_path, backward, source))
    x, total, d = torch.ones(3, 8), torch.ones(()), torch.arange(8.0)
    assert torch.equal(kernel(x, total, d), 2 * d.expand(3, 8))
    with pytest.raises(GuardError, match="`d_output_0` must have N in dimension 0"):
        kernel(x, total, d[:4])
    with pytest.raises(GuardError, match="`output_1` must have 0 dimensions"):
        kernel(x, d, d)


def test_a_float_does_not_slip_past_the_guard_on_an_int_argument():
    declared = make_task({"a": "bf16[M]", "n": 4}, "return a * n", {"M": 8})
    with pytest.raises(InputError, match="declares as an int"):
        check_assertions(parse(guards(declared)), [torch.empty(8), 5.0])


def test_an_assert_on_a_scalar_is_checked_in_every_call(tmp_path):
    source = program("y = store(acc * p)", extra=["p"]).replace("    with", "    assert p > 0\n    with")
    (tmp_path / "program.py").write_text(source)
    kernel, (a, w, _) = coda_agent.load(tmp_path / "program.py"), ones()
    assert kernel(a, w, 0.5).unique().tolist() == [32]
    with pytest.raises(GuardError, match="p > 0"):
        kernel(a, w, -0.5)


@pytest.mark.parametrize("name", builtin_names())
def test_a_tasks_guards_pass_the_shapes_that_it_is_checked_at(name):
    built_in = load_task(name)
    derived = {entry.name: entry.shape for entry in built_in.inputs[len(built_in.declared) :]}
    for sizes in (built_in.shapes[0], small_shape(built_in)):
        check_assertions(parse(guards(built_in, (), derived)), meta_arguments(built_in, sizes))


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(6, 16), (12, 4), (24,), (5,), 4], None),
        ([(6, 16), (13, 4), (24,), (5,), 4], r"2\*B\*T in dimension 0"),
        ([(6, 16), (12, 5), (24,), (5,), 4], "H//2 in dimension 1"),
        ([(6, 15), (12, 3), (24,), (5,), 4], "H must come to a whole number"),
        ([(6, 16), (12, 4), (20,), (5,), 4], "G must come to a whole number"),
        ([(6, 16), (12, 4), (24,), (5,), 5], "only where n is 4"),
    ],
)
def test_guards_hold_sizes_that_are_declared_only_within_expressions(shapes, cause):
    inputs = {"a": "bf16[B*T, 2*H]", "b": "bf16[2*B*T, H//2]", "c": "bf16[G*Dh]", "d": "bf16[P//3]", "n": 4}
    declared = make_task(inputs, "return a", {"B": 2, "T": 4, "H": 8, "G": 2, "Dh": 8, "P": 9}, "fixed: [Dh]")
    arguments = [shape if isinstance(shape, int) else torch.empty(shape) for shape in shapes]
    with pytest.raises(GuardError, match=cause) if cause else contextlib.nullcontext():
        check_assertions(parse(guards(declared)), arguments)


def test_a_winner_whose_gradients_were_not_compared_has_none_if_its_reference_steers_autograd(winner):
    stopped = task("return a @ w.detach().T + bias", {"bias": "fp32[N]"}, dtype="fp32")
    out = winner(scaled(1.0), (), stopped)(*(x.requires_grad_() for x in ones()))
    assert out.unique().tolist() == [65]
    with pytest.raises(InputError, match=r"uses `detach`.*export --backward"):
        out.sum().backward()


def test_a_winner_refuses_only_the_gradients_that_are_not_its_references(winner):
    stopped = task("return a @ w.T + bias.detach()", {"bias": "fp32[N]"}, dtype="fp32")
    kernel, (a, w, bias) = winner(scaled(1.0), (), stopped, other_gradients=("bias",)), ones()
    kernel(a.requires_grad_(), w, bias).sum().backward()
    assert a.grad.unique().tolist() == [8]
    with pytest.raises(InputError, match="gives `bias` another gradient"):
        kernel(a, w, bias.requires_grad_()).sum().backward()


def test_a_task_may_say_that_it_has_no_gradient(winner):
    marked = task("return a @ w.T + bias", {"bias": "fp32[N]"}, dtype="fp32", more="no_gradient: it is reversed")
    with pytest.raises(InputError, match="no gradient, since it is reversed"):
        winner(scaled(1.0), (), marked, other_gradients=())(*(x.requires_grad_() for x in ones())).sum().backward()
