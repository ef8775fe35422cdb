import json
import subprocess
import sys
import types

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from coda_agent.agent import new_record, submit
from coda_agent.agent.step import outside_author
from coda_agent.compiler.runtime.fakes import empty_outputs
from coda_agent.errors import InputError
from coda_agent.evaluator import Profile, Verdict
from coda_agent.primitives import parse
from coda_agent.runs import Run
from coda_agent.runs.export import function_name, module_source, read_solved
from coda_agent.runs.export.timing import steps, with_gradients
from coda_agent.tasks import builtin_names, builtin_solution, draw, load_task, parse_task
from coda_agent.tasks.shapes import small_shape
from tests.nn.comparing import error

SIZES = {"M": 19, "D": 24, "H": 40}

# Its outputs are transposed, an input, and twice the same. It has both kinds of number, and an input with no gradient.
AWKWARD = """name: 2-way.pool
about: Pools a scaled matrix.
inputs: {x: "fp32[M, N]", shift: "fp32[N]", scale: 0.5, span: 4}
reference: |
  def reference(x, shift, scale, span):
      pooled = (x * scale + shift).unflatten(1, (-1, span)).sum(2)
      return pooled.T, x, pooled.T
shapes: [{M: 8, N: 16}]
"""
AWKWARD_FORWARD = '''def kernel(x, shift, scale, span):  # """ + \\
    with tiles(x) as t:
        pooled = store(group_sum(t * scale + per_column(shift), span))
    return pooled.T, x, pooled.T
'''
AWKWARD_BACKWARD = """def kernel(x, shift, scale, span, d_first, d_x, d_second):
    with tiles(d_x) as d:
        total = store(d + (per_group(d_first.T) + per_group(d_second.T)) * scale)
    return total
"""


class Approving:
    def submit(self, source):
        profile = Profile(sizes={}, launches=(), measured=False, time_us=10, limit_us=9)
        return Verdict(correct=True, stage="timing", passes=1, profiles=[profile])

    confirm = submit


def solved_run(folder, task, program):
    with Run.create(new_record(task, outside_author("test")), folder) as run:
        if program:
            submit(run, Approving(), program, program)
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    names = ("mlp_bias_gelu", "mlp_bias_gelu_backward")
    return [solved_run(tmp_path_factory.mktemp(name), load_task(name), builtin_solution(name)) for name in names]


def imported(name, source):
    """torch.compile looks a function's module up by name."""
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
    return module


def exported(folder, *runs):
    solved = [read_solved(run) for run in runs]
    return getattr(imported(f"exported_{folder.name}", module_source(*solved)), function_name(solved[0].task))


@pytest.fixture(scope="module")
def mlp(pair, tmp_path_factory):
    return exported(tmp_path_factory.mktemp("module"), *pair)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def output_and_gradients(function, sizes=SIZES, dtype=torch.bfloat16, device="cpu"):
    leaves = [x.to(dtype).requires_grad_() for x in draw(load_task("mlp_bias_gelu"), sizes, device=device)]
    out = function(*leaves)[0]
    return out, *torch.autograd.grad(out.float().square().sum(), leaves)


def assert_right(function, tolerance=0.01, **settings):
    got = output_and_gradients(function, **settings)
    want = output_and_gradients(load_task("mlp_bias_gelu").reference, **settings | {"dtype": torch.float64})
    assert max(map(error, got, want)) < tolerance
    return got


def test_a_joined_pair_gives_the_references_gradients(mlp):
    assert_right(mlp)
    assert_right(mlp, tolerance=1e-5, dtype=torch.float32)


def test_it_compiles_whole_and_once_for_every_size(mlp, device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend=backend)
    assert_right(compiled, device=device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(compiled, sizes={"M": 33, "D": 16, "H": 56}, device=device)


def test_autocast_gives_fp32_inputs_the_tasks_dtypes(mlp):
    out, *gradients = assert_right(torch.autocast("cpu", torch.bfloat16)(mlp), dtype=torch.float32)
    assert [x.dtype for x in (out, *gradients)] == [torch.bfloat16] + [torch.float32] * 4


@pytest.mark.gpu
def test_it_replays_in_a_cuda_graph(mlp):
    run = steps(mlp, load_task("mlp_bias_gelu_backward"), {"M": 300, "D": 128, "H": 264}, "cuda")["exported"]
    want, graph = run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = run()
    graph.replay()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_saved_outputs_carry_no_gradient_and_a_wrong_rank_is_named(mlp):
    x, *weights = (x.requires_grad_() for x in draw(load_task("mlp_bias_gelu"), SIZES))
    assert [y.requires_grad for y in mlp(x, *weights)] == [True, False]
    with pytest.raises(ValueError, match="`x` must have 2 dimensions"):
        mlp(x[None], *weights)


def test_views_numbers_and_unused_outputs_survive_the_export(tmp_path):
    task = parse_task(AWKWARD, "task.yaml")
    forward = solved_run(tmp_path / "forward", task, AWKWARD_FORWARD)
    backward = solved_run(tmp_path / "backward", parse_task(AWKWARD + "gradients: [x]", "task.yaml"), AWKWARD_BACKWARD)
    pool = exported(tmp_path, forward, backward)
    x, shift = torch.randn(5, 24, requires_grad=True), torch.randn(24)
    for function in (pool, torch.compile(pool, fullgraph=True, backend="aot_eager")):
        got, want = function(x, shift, 3.0, 8), task.reference(x, shift, 3.0, 8)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(outputs[0].sum(), x) for outputs in (got, want)))
    with pytest.raises(RuntimeError, match="no gradient for `shift`"):
        pool(x, shift.requires_grad_(), 3.0, 8)[0].sum().backward()
    with pytest.raises(InputError, match="no gradient for a float argument"):
        pool(x, shift.detach(), torch.tensor(3.0, requires_grad=True), 8)


@pytest.mark.filterwarnings("error::coda_agent.compiler.runtime.gradients.GradientWarning")
def test_without_a_backward_run_it_carries_a_derived_backward_pass(pair, tmp_path, device):
    mlp = exported(tmp_path, pair[0])
    assert_right(mlp, tolerance=1e-5, dtype=torch.float32, device=device)
    assert_right(torch.autocast(device, torch.bfloat16)(mlp), dtype=torch.float32, device=device)
    compiled = torch.compile(mlp, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    assert_right(compiled, device=device)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(compiled, sizes={"M": 33, "D": 16, "H": 16}, device=device)


@pytest.mark.parametrize("name", [name for name in builtin_names() if not load_task(name).gradients][::3])
def test_the_fake_outputs_are_the_references_at_other_sizes(name):
    task = load_task(name)
    arguments = draw(task, small_shape(task))
    fakes = empty_outputs(parse(builtin_solution(name)), arguments)
    assert [(y.shape, y.dtype) for y in fakes] == [(y.shape, y.dtype) for y in task.reference(*arguments)]


@pytest.mark.parametrize(
    ("returned", "recompiles"),
    [
        ("x[::2]", False),
        ("x[1:, :12]", False),
        ("x.flatten()", False),
        ("x.reshape(-1, span)", False),
        ("x[:floor(x.shape[0] / 2)]", True),
    ],
)
def test_under_torch_compile_sizes_may_be_products_quotients_and_slices(returned, recompiles, tmp_path):
    program = f"def kernel(x, shift, scale, span):\n    return {returned}\n"
    op = exported(tmp_path, solved_run(tmp_path / "run", parse_task(AWKWARD, "task.yaml"), program))
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(op, fullgraph=True, dynamic=True, backend=counter)
    for x in (torch.randn(7, 40), torch.randn(10, 8)):
        before = counter.frame_count
        expected = eval(returned, {"x": x, "span": 4, "floor": int})
        assert torch.equal(compiled(x, x[0].clone(), 1.0, 4), expected)
    assert (counter.frame_count > before) == recompiles


@pytest.mark.parametrize("joined", [True, False])
def test_every_timed_rival_computes_the_same_gradients(pair, tmp_path, joined):
    mlp, derived = exported(tmp_path, *pair[: 1 + joined]), read_solved(pair[0])
    task = load_task("mlp_bias_gelu_backward") if joined else with_gradients(derived.task, derived.program)
    with torch.compiler.set_stance("force_eager"):
        found = [step() for step in steps(mlp, task, SIZES, "cpu").values()]
    assert all(max(map(error, gradients, found[1])) < 0.02 for gradients in found)


def test_runs_that_are_no_pair_are_refused(pair, tmp_path):
    forward, backward = map(read_solved, pair)
    other = parse_task(backward.task.text.replace("F.gelu", "F.silu"), "task.yaml")
    for runs, message in [
        ((backward,), "solved a backward task"),
        ((forward, forward), "no `gradients`"),
        ((forward, read_solved(solved_run(tmp_path, other, backward.program))), "references differ"),
    ]:
        with pytest.raises(InputError, match=message):
            module_source(*runs)


def test_an_unsolved_or_edited_run_is_refused(tmp_path):
    task = parse_task(AWKWARD, "task.yaml")
    with pytest.raises(InputError, match="no correct program"):
        read_solved(solved_run(tmp_path / "unsolved", task, None))
    (solved_run(tmp_path / "edited", task, AWKWARD_FORWARD) / "best.py").write_text(AWKWARD_BACKWARD)
    with pytest.raises(InputError, match=r"best\.py was edited"):
        read_solved(tmp_path / "edited")


def test_exporting_runs_none_of_the_tasks_code(tmp_path):
    task = parse_task(AWKWARD, "task.yaml")
    run = solved_run(tmp_path / "run", task, AWKWARD_FORWARD)
    record = json.loads((run / "run.json").read_text())
    record["task"]["text"] = AWKWARD.replace("      pooled =", "      raise SystemExit\n      pooled =")
    (run / "run.json").write_text(json.dumps(record))
    assert "def op_2_way_pool(" in module_source(read_solved(run))


def test_the_command_writes_a_module_that_imports_nothing_of_the_agent(cli, pair, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = ["export", pair[0], "--backward", pair[1], "--json"]
    status, output, _ = cli(*command)
    assert (status, json.loads(output)["module"]) == (0, "mlp_bias_gelu.py")
    assert [cli(*command)[0], cli(*command, "--force")[0], cli("export", pair[0], "--force")[0]] == [2, 0, 0]
    script = (
        "import mlp_bias_gelu, sys, torch; x = torch.ones(8, 8, requires_grad=True)\n"
        "mlp_bias_gelu.mlp_bias_gelu(x, x, x[0], x)[0].sum().backward()\n"
        "print(*{m.split('.')[1] for m in sys.modules if m.startswith('coda_agent.')})"
    )
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert set(loaded.split()) & {"compiler", "graph", "tasks", "evaluator", "runs", "agent", "cli"} == {"compiler"}


@pytest.mark.gpu
@pytest.mark.parametrize("joined", [True, False])
def test_the_command_times_both_passes(cli, pair, tmp_path, joined):
    backward = ["--backward", pair[1]] * joined
    status, output, _ = cli("export", pair[0], *backward, "--out", tmp_path / "mlp.py", "--time", "--json")
    (timing,) = json.loads(output)["timings"]
    assert status == 0
    assert all(timing[name]["peak_bytes"] > 16384 * 5632 * 2 for name in ("exported", "eager", "torch.compile"))
