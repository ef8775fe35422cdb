import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from coda_agent.errors import InputError
from coda_agent.tasks import draw, load_task, meta_arguments, parse_task
from coda_agent.tasks.shapes import small_shape
from tests.tasks.samples import PROJECTION, make_task


def edited(old, new):
    assert old in PROJECTION
    return PROJECTION.replace(old, new)


def test_a_task_is_read_whole():
    task = parse_task(PROJECTION)
    assert [str(entry) for entry in task.inputs] == ["x: bf16[M, K]", "w: bf16[N, K]", "bias: bf16[N]", "eps: 1e-06"]
    assert (task.name, task.about, task.dtype) == ("projection", "A projection with a bias.", torch.bfloat16)
    assert task.shapes == ({"M": 4096, "N": 2048, "K": 1024},)


def test_sizes_may_be_expressions_of_names_and_integer_arguments():
    inputs = {"x": "fp32[2*H, (Hq + 1) * Dh, Dh/2, 3]", "s": "bf16[]", "v": "bool[H // groups]", "groups": 4, "p": 2.0}
    x, s, v, groups, p = meta_arguments(
        make_task(inputs, "return x", "{H: 9, Hq: 2, Dh: 8}"), {"H": 9, "Hq": 2, "Dh": 8}
    )
    assert (x.shape, s.shape, v.shape) == ((18, 24, 4, 3), (), (2,))
    assert (type(groups), type(p)) == (int, float)


@pytest.mark.parametrize(
    "text",
    [
        PROJECTION.replace("\n", "\r\n"),
        "\ufeff" + PROJECTION,
        "# A comment.\n---\n" + edited("eps: 1e-6", "eps: 1e-6  # small") + "\n\n",
        edited("1e-6", "0.000001"),
        edited("1e-6", "1.0E-6"),
        edited("bf16", "bfloat16"),
        edited("bf16", "BF16"),
        edited("bf16", "torch.bfloat16"),
        edited("bf16[M, K]", "bf16 [ M ,K ]"),
        edited("bias: bf16[N]", "bias:\n    type: 'bf16[N,]'\n    values: normal"),
        edited("  - {M: 4096, N: 2048, K: 1024}", "- K: 1_024\n  N: 2048\n  M: 4096"),
        edited("y = x @ w.T", "y = x@w.T  # the product"),
        PROJECTION + "fixed:\n",
    ],
)
def test_a_file_as_people_save_it_is_the_same_task(text, tmp_path):
    (tmp_path / "task.yml").write_bytes(text.encode())
    assert load_task(tmp_path / "task.yml").digest == parse_task(PROJECTION).digest


@pytest.mark.parametrize(("old", "new"), [("1e-6", "1e-5"), ("+ bias", "- bias"), ("weight", "normal"), ("4096", "64")])
def test_a_change_of_meaning_changes_the_digest(old, new):
    assert parse_task(edited(old, new)).digest != parse_task(PROJECTION).digest


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (edited("shapes:", "shape:"), 12, "unknown key `shape`.*did you mean `shapes`"),
        (edited("values:", "valeus:"), 5, "did you mean `values`"),
        (edited("values: weight", "values: seed"), 5, "is a seed, so its type is int64"),
        (edited("weight", "wieght"), 5, "did you mean `weight`"),
        (edited("  eps:", "  x: bf16[M]\n  eps:"), 7, "`x` is repeated; it is also at line 4"),
        (PROJECTION + "name: again\n", 14, "`name` is repeated"),
        (edited("K: 1024", "K: 1024, K: 8"), 13, "`K` is repeated"),
        (edited("name: projection\n", ""), 1, "lacks the key `name`"),
        (edited("bf16[N]", "bf16[Q]"), 6, "`Q` of `bias` is unbound"),
        (edited("K: 1024", "k: 1024"), 4, "`K` of `x` is unbound.*gives `k`"),
        (edited("K: 1024", "K: 1024, Z: 3"), 13, "unknown key `Z`"),
        (edited("K: 1024", "K: -1"), 13, "at least 1"),
        (edited("K: 1024", "K: 2.5"), 13, "whole number"),
        (edited("bf16[N]", "fp8[N]"), 6, "unknown dtype `fp8`"),
        (edited("bf16[N]", "bf16(N)"), 6, "a type such as"),
        (edited("bf16[N]", "bf16[N**N]"), 6, "is not a size"),
        (edited("bf16[N]", "bf16[len(N)]"), 6, "is not a size"),
        (edited("bf16[N]", "bf16[N/3]"), 13, "2048/3"),
        (edited("bf16[N]", "bf16[N/0]"), 13, "divides by zero"),
        (edited("1e-6", ".nan"), 7, "finite"),
        (edited("1e-6", "true"), 7, "must be a number"),
        (edited('"bf16[N, K]"', "bf16[N, K]"), 5, "needs quotes"),
        (edited("  bias:", "\tbias:"), 6, "tabs"),
        (edited("A projection", "A\x1bprojection"), 2, "U\\+001B"),
        (edited("x @ w.T", "x @ @ w.T"), 10, "syntax error"),
        (edited("reference: |", "reference: >"), 8, "write `reference: \\|`"),
        (edited("(x, w, bias, eps)", "(x, w, bias)"), 9, "the inputs are, in order"),
        (edited("(x, w, bias, eps)", "(w, x, bias, eps)"), 9, "the inputs are, in order"),
        (edited("projection\n", "../projection\n"), 1, "used in file names"),
        (edited("  bias:", "  lambda:"), 6, "Python parameter"),
        (PROJECTION + "fixed: [k]\n", 14, "did you mean `K`"),
        (PROJECTION + "multiple_of: {K: 48}\n", 14, "not a multiple of 48"),
        (PROJECTION + "gradients: [eps]\n", 14, "unknown float tensor input `eps`"),
        (PROJECTION + "saved: [0]\n", 14, "`gradients` too"),
        (PROJECTION + "prepare: |\n  def prepare(bais): pass\n", 15, "did you mean `bias`"),
        ("", 1, "empty"),
        ("- a list\n", 1, "must be a mapping"),
    ],
)
def test_a_mistake_is_reported_with_its_file_line_and_cause(text, line, cause):
    with pytest.raises(InputError, match=f"^task.yaml:{line}: .*{cause}"):
        parse_task(text, "task.yaml")


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("x @ w.T", "x @ weights.T", 10, "NameError.*weights"),
        ("y + bias", "y + x.nothing", 11, "AttributeError"),
        ("x @ w.T", "x @ w.T @ x.T @ w", 10, "RuntimeError"),
        ("return y + bias + eps", "y + bias", 9, "returned NoneType"),
        ("  def reference", "  raise SystemExit(0)\n  def reference", 9, "SystemExit"),
    ],
)
def test_a_reference_that_raises_is_reported_at_its_line(old, new, line, cause):
    task = parse_task(edited(old, new), "task.yaml")
    with pytest.raises(InputError, match=f"^task.yaml:{line}: `reference` .*{cause}"):
        task.reference(*draw(task, {"M": 3, "N": 5, "K": 7}))


def test_a_reference_that_always_raises_is_blamed_when_shapes_are_derived():
    with pytest.raises(InputError, match=r"task.yaml:11: .*NameError"):
        small_shape(parse_task(edited("y + bias", "y + nothing"), "task.yaml"))


def test_loading_runs_none_of_the_tasks_code(tmp_path):
    marker = tmp_path / "ran"
    task = parse_task(edited("  def reference", f"  open({str(marker)!r}, 'w').close()\n  def reference"))
    assert task.digest
    assert not marker.exists()
    task.reference(*meta_arguments(task, task.shapes[0]))
    assert marker.exists()


ALIASES = "a0: &a0 [x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(30))


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (PROJECTION + "#" * 300_000, "262,144 characters"),
        (ALIASES, "10,000 values"),
        ("a: &a [*a]", "inside what it repeats"),
        ("a: " + "[" * 5000, "16 levels"),
        (edited("bf16[N]", f"bf16[{'N+' * 200}N]"), "200 characters"),
        (edited("bf16[N]", f"bf16[{'1, ' * 9}]"), "8 dimensions"),
        (edited("4096", "4096000000"), "128 GiB"),
        (edited("4096", "9" * 5000), "must be a number"),
        (edited("x @ w.T", "(" * 5000 + "x" + ")" * 5000), "syntax error"),
    ],
    ids=range(9),
)
def test_a_file_past_a_limit_is_refused_by_naming_it(text, limit):
    with pytest.raises(InputError, match=limit):
        parse_task(text)


def test_an_unknown_task_suggests_near_names():
    with pytest.raises(InputError, match="did you mean `residual_norm_swiglu`"):
        load_task("residual-norm-swiglo")


def test_a_missing_file_is_not_taken_for_a_misspelt_name(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent.yaml"):
        load_task(str(tmp_path / "absent.yaml"))


PIECES = [
    *"[]{}:,-&*!|>#'\"?%@\t\n\0 ",
    "!!int x",
    "!!float ",
    "&a ",
    "*a",
    "1e400",
    "0x",
    "null",
    "---\n",
    "<<: ",
    "\x85",
]


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(PROJECTION)), st.integers(0, 8), st.lists(st.sampled_from(PIECES), max_size=3))
def test_a_damaged_file_gives_a_task_or_an_error_with_its_name(start, cut, pieces):
    try:
        assert parse_task(PROJECTION[:start] + "".join(pieces) + PROJECTION[start + cut :], "task.yaml").inputs
    except InputError as error:
        assert str(error).startswith("task.yaml:")
