import pytest
import torch

from coda_agent.primitives import meaning, parse, verify
from coda_agent.tasks import (
    builtin_names,
    builtin_solution,
    derive_shape,
    draw,
    exact,
    is_builtin,
    load_task,
    meta_arguments,
    parse_task,
    widen,
)
from coda_agent.tasks.lint import lint

every_task = pytest.mark.parametrize("name", builtin_names())


@every_task
@pytest.mark.parametrize(("kind", "distribution"), [("small", "tiny"), ("one_row", "normal"), ("ragged", "outliers")])
def test_the_known_solution_means_what_the_reference_does(name, kind, distribution):
    task = load_task(name)
    arguments = draw(task, derive_shape(task, kind), 1, distribution, vary_scalars=True)
    program = verify(parse(builtin_solution(name)), arguments)
    for ours, expected in zip(meaning(program, widen(task, arguments)), exact(task, arguments), strict=True):
        torch.testing.assert_close(ours, expected, rtol=1e-9, atol=1e-9 * expected.abs().max().item())


@every_task
def test_the_known_solution_has_the_references_shapes_and_dtypes_when_timed(name):
    task = load_task(name)
    arguments = meta_arguments(task, task.shapes[-1])
    program = verify(parse(builtin_solution(name)), arguments)
    with torch.fx.experimental._config.patch(meta_nonzero_assume_all_nonzero=True):  # for a loop over experts
        expected = [(tuple(x.shape), x.dtype) for x in task.reference(*arguments)]
    assert [(tuple(x.shape), x.dtype) for x in program.outputs] == expected


@every_task
def test_a_builtin_task_is_named_as_its_file_and_lints_clean(name):
    task = load_task(name)
    assert task.name == name
    assert lint(task) == []


def test_an_edited_copy_of_a_builtin_task_is_not_builtin():
    task = load_task("lora")
    assert is_builtin(task)
    assert not is_builtin(parse_task(task.text.replace("* scale", "/ scale")))


def test_the_two_backward_kernels_chain_into_autograds_gradients():
    def run(name, *arguments):
        return exact(load_task(name), arguments)

    torch.manual_seed(0)
    shapes = [(5, 6), (6,), (7, 6), (7, 6), (6, 7), (5, 6)]
    hidden, gain, w_gate, w_up, w_down, dy = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in shapes)
    r = torch.rsqrt(hidden.square().mean(-1) + 1e-6)
    gate, up = ((hidden * r[:, None] * gain) @ w.T for w in (w_gate, w_up))
    out = hidden + (torch.nn.functional.silu(gate) * up) @ w_down.T

    d_up, d_gate, _, q = run("gemm_swiglu_backward", dy, w_down, gate, up)
    dz, w = torch.cat([d_gate, d_up], 1), torch.cat([w_gate, w_up])
    d_hidden, _, d_gain = run("gemm_rmsnorm_backward", dz, w, hidden, gain, r, q, dy)

    torch.testing.assert_close((d_hidden, d_gain), torch.autograd.grad(out, (hidden, gain), dy))
