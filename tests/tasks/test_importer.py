import copy
import math

import numpy
import pytest
import torch
from torch import nn
from torch.nn import functional

from coda_agent.errors import InputError
from coda_agent.tasks import derive_shape, draw, exact, parse_task
from coda_agent.tasks.importer import from_kernelbench, from_module


class Projected(nn.Module):
    """A square projection, then whatever a test puts after it."""

    def __init__(self, after, **parts):
        super().__init__()
        self.linear = nn.Linear(48, 48)
        self.after = after
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.after(self, self.linear(x), x)


def layers(*modules):
    return Projected(lambda self, z, x: self.rest(z), rest=nn.Sequential(*modules))


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def in_place(self, z, x):
    z += x
    z *= 0.5
    return functional.relu(z.sub_(0.1), inplace=True)


def through_a_view(self, z, x):
    z[:, ::2].mul_(3)
    z[:, 0] = 1.0
    return z


def attention(self, z, x):
    q, k, v = (part.view(z.size(0), 3, 16).unsqueeze(2) for part in self.qkv(z).split(48, dim=-1))
    return (torch.softmax(q @ k.transpose(-2, -1) / math.sqrt(q.size(-1)), 1) @ v).reshape(-1, 48)


# Each with the number of its sizes that are free to change.
MODULES = {
    "activations": (layers(nn.LeakyReLU(0.2), nn.GELU("tanh"), nn.Hardswish(inplace=True), nn.Softmax(1)), 3),
    "layer_norm": (layers(nn.LayerNorm(48)), 3),
    "rms_norm": (layers(nn.RMSNorm(48, eps=1e-5)), 3),
    "group_norm": (layers(nn.GroupNorm(6, 48), nn.Hardtanh()), 3),
    "batch_norm": (layers(nn.BatchNorm1d(48, momentum=None)), 3),
    "batch_norm_eval": (layers(nn.BatchNorm1d(48), nn.Dropout()).eval(), 3),
    "instance_norm": (Projected(lambda s, z, x: s.norm(z[:, None, None])[:, 0, 0], norm=nn.InstanceNorm2d(1)), 3),
    "channels": (layers(nn.Unflatten(1, (4, 12)), nn.InstanceNorm1d(4, affine=True), nn.Flatten()), 3),
    "pooling": (layers(nn.Unflatten(1, (1, -1)), nn.AvgPool1d(4), nn.MaxPool1d(3), nn.AdaptiveAvgPool1d(2)), 3),
    "glu": (Projected(lambda s, z, x: (lambda a, b: a * b.sigmoid())(*z.chunk(2, 1))), 3),
    "residual": (Projected(lambda s, z, x: z + x.clone().detach()), 2),
    "in_place": (Projected(in_place), 2),
    "through_a_view": (Projected(through_a_view), 3),
    "any_rank": (
        Projected(lambda s, z, x: z * s.a + s.b - s.c, a=parameter(), b=parameter(1, 48), c=parameter(1, 1, 1)),
        3,
    ),
    "operators": (Projected(lambda s, z, x: (1 - z) ** 2 + 2 / (3 + z.abs()) + 2**-z + (z > 0) * (z == z) - z.T.mT), 3),
    "constants": (Projected(lambda s, z, x: torch.min(z, s.cap).clamp(min=-math.inf), cap=torch.tensor(0.5)), 3),
    "factories": (Projected(lambda s, z, x: z.max(torch.tensor(0.0, device=z.device)) + torch.arange(z.shape[1])), 3),
    "several_results": (Projected(lambda s, z, x: {"top": z.max(1).values, "spread": z.std(0)}), 3),
    "hard_coded_view": (Projected(lambda s, z, x: z.view(-1, 6, 8).amax(-1).view(10, 6, 1, 1)), 3),
    "size_in_python": (Projected(lambda s, z, x: z / math.sqrt(z.shape[1])), 2),
    "length_in_python": (Projected(lambda s, z, x: z / len(z)), 2),
    "attention": (Projected(attention, qkv=nn.Linear(48, 144, bias=False)), 4),
}


def arguments_of(module, task, *inputs):
    named = {**dict(module.named_parameters()), **dict(module.named_buffers()), **vars(module)}
    state = {name.replace(".", "_"): value for name, value in named.items()}
    return [*inputs, *(state[entry.name] for entry in task.inputs[len(inputs) :])]


@pytest.mark.parametrize("name", MODULES)
def test_an_imported_task_computes_what_the_module_does_and_its_sizes_are_free(name):
    torch.manual_seed(0)
    module, free = MODULES[name]
    for value in module.parameters():
        nn.init.normal_(value, std=0.3)
    x, before = torch.randn(10, 48), copy.deepcopy(module.state_dict())

    task = from_module(module, x).task

    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    expected = copy.deepcopy(module).double()(x.double())
    expected = tuple(expected.values()) if isinstance(expected, dict) else (expected,)
    torch.testing.assert_close(exact(task, arguments_of(module, task, x)), expected)
    assert len(task.shapes[0]) == free
    sizes = derive_shape(task, "ragged")
    assert sizes != task.shapes[0]
    assert all(output.isfinite().all() for output in task.reference(*draw(task, sizes)))


def test_the_file_is_plain_pytorch_with_named_sizes_and_whole_groups():
    imported = from_module(layers(nn.GroupNorm(3, 48, affine=False)), [torch.rand(4, 48)], name="a norm", dtype="bf16")
    assert imported.task.text.endswith("""\
name: a_norm
about: "A square projection, then whatever a test puts after it."
inputs:
  x: bf16[M, K]
  linear_weight: {type: "bf16[N, K]", values: weight}
  linear_bias: bf16[N]
reference: |
  def reference(x, linear_weight, linear_bias):
      h1 = F.linear(x, linear_weight, linear_bias)
      h2 = F.group_norm(h1, h1.shape[1] // 16)
      return h2
multiple_of: {N: 16}
shapes:
  - {M: 4, K: 48, N: 48}
""")


def test_arithmetic_on_sizes_and_scalar_arguments_holds_at_other_values():
    class Scaled(nn.Module):
        def forward(self, x, scale):
            return x.sum(0) / x.shape[0] * (1 - scale) * x.size(-1) ** -0.5 + x.numel()

    task = from_module(Scaled(), [torch.randn(8, 16), 0.25]).task
    x = torch.randn(3, 5)
    torch.testing.assert_close(task.reference(x, 0.75)[0], Scaled()(x, 0.75))


@pytest.mark.parametrize(
    ("use", "free"),
    [
        (lambda x, n: x * (0.5 / n), True),
        (lambda x, n: x * (n >> 1) if isinstance(n, int) and n > 2 else x, True),
        (lambda x, n: x / int(n), False),
        (lambda x, n: x * math.log(n), False),
        (lambda x, n: x / numpy.sqrt(n), False),
        (lambda x, n: x * divmod(100, n)[0], False),
        (lambda x, n: sum(x[:, i] for i in range(n)), False),
        (lambda x, n: x / numpy.prod([n, 2]), False),
        (lambda x, n: x / x.stride(0), False),
        (lambda x, n: x / x.nbytes, False),
        (lambda x, n: x / len(x.unbind(1)), False),
        (lambda x, n: x / len(x.split(7, 1)), False),
    ],
)
def test_a_size_that_python_uses_is_followed_or_else_kept_as_a_number(use, free):
    class Using(nn.Module):
        def forward(self, x):
            return use(x, x.shape[1])

    task = from_module(Using(), torch.randn(40, 30)).task
    (x,) = draw(task, derive_shape(task, "ragged"))
    assert (x.shape[1] != 30) == free
    torch.testing.assert_close(task.reference(x)[0], Using()(x))


@pytest.mark.parametrize(
    ("use", "example", "other"),
    [
        (lambda x, t: x * math.exp(t) + t, 0.5, None),
        (lambda x, t: x * max(1 - t, 0.1), 0.5, None),
        (lambda x, t: x * t if t else -x, 0.0, None),
        (lambda x, t: x * {2: 0.5, 3: 0.25}[t], 2, None),
        (lambda x, t: sum(x[:, i] for i in range(t)), 3, None),
        (lambda x, t: x.view(-1, 6, t).sum(2), 4, None),
        (lambda x, t: x.view(x.shape[0], -1, t).sum(2), 4, 3),
        (lambda x, t: nn.functional.avg_pool1d(x, t, t), 4, 3),
        (lambda x, t: nn.functional.leaky_relu(x, t / 2), 0.5, 3.0),
    ],
)
def test_a_scalar_argument_is_followed_or_else_is_no_input_of_the_task(use, example, other):
    class Using(nn.Module):
        def forward(self, x, t):
            return use(x, t)

    imported = from_module(Using(), [x := torch.randn(40, 24), example])
    followed = [] if other is None else [other]
    assert [entry.name for entry in imported.task.inputs] == ["x", *["t"] * len(followed)]
    assert any(f"the constant {example}" in notice for notice in imported.notices) != bool(followed)
    torch.testing.assert_close(imported.task.reference(x, *followed)[0], use(x, other or example))


def test_training_mode_is_kept_and_buffer_updates_are_dropped_with_a_notice():
    def average(self, z, x):
        self.rest[0].running_mean.mul_(0.9).add_(z.mean(0))
        return self.rest(z)

    imported = from_module(Projected(average, rest=nn.Sequential(nn.BatchNorm1d(48))), torch.randn(10, 48))
    assert "training=True" in imported.task.source
    assert "running" not in imported.task.source
    assert any("Training mode is kept" in notice for notice in imported.notices)


def test_indices_are_drawn_below_the_size_that_they_index():
    task = from_module(nn.Embedding(500, 32), torch.tensor([[0, 499, 7], [1, 2, 3]])).task
    indices, table = draw(task, derive_shape(task, "small"))
    assert indices.max() == len(table) - 1


def test_inputs_are_positive_where_the_module_needs_them_so():
    imported = from_module(Projected(lambda s, z, x: z + x.log()), torch.rand(10, 48))
    assert imported.task.inputs[0].values == "positive"
    assert any("positive" in notice for notice in imported.notices)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (layers(nn.Dropout(0.2)), "^the module gives different results.*dropout is random"),
        (Projected(lambda s, z, x: (lambda top: top - top.mean(1, keepdim=True))(z.amax(1, True))), "constant"),
        (Projected(lambda s, z, x: z if z.sum() > 0 else -z), "reads a tensor's values"),
        (Projected(lambda s, z, x: z @ x), "forward raised"),
        (Projected(lambda s, z, x: 3), "must return a tensor"),
        (Projected(lambda s, z, x: setattr(z, "data", z.sign()) or z), "assigns to a tensor's `data`"),
    ],
)
def test_a_module_that_makes_no_task_is_refused_with_the_reason(module, cause):
    with pytest.raises(InputError, match=cause):
        from_module(module, torch.randn(10, 48))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


def scaled_without_gradients(self, z, x):
    with torch.no_grad():
        scale = z.abs().amax(-1, keepdim=True).add_(1)
    return z / scale


def clamped_without_gradients(self, z, x):
    with torch.no_grad():
        z.clamp_(-1, 1)
    return z


def hooked(self, z, x):
    if z.requires_grad:
        z.register_hook(torch.neg)
    return z


def test_what_a_module_computes_with_gradients_off_has_none_in_its_task():
    module, x = Projected(scaled_without_gradients), torch.randn(10, 48, requires_grad=True)
    with torch.no_grad():
        task = from_module(module, x).task
    outputs = module(x), *task.reference(x, *module.parameters())
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), [x, *module.parameters()]) for y in outputs))
    assert not task.no_gradient


@pytest.mark.parametrize(
    ("after", "cause"),
    [(lambda s, z, x: Reversed.apply(z), "Function"), (clamped_without_gradients, "in place"), (hooked, "requires_")],
)
def test_a_task_says_so_if_its_reference_lacks_the_modules_gradient(after, cause):
    task = from_module(Projected(after), torch.randn(10, 48)).task
    assert cause in task.no_gradient
    with pytest.raises(InputError, match=f"a backward task needs .*{cause}"):
        parse_task(f"{task.text}gradients: [x]")


PROBLEM = """\
import torch

class Model(torch.nn.Module):
    def __init__(self, width, slope):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(width, width) * 0.02)
        self.slope = slope

    def forward(self, x):
        return torch.matmul(x, self.weight.T) * self.slope

def get_inputs():
    return [torch.rand(64, 150_000)]

def get_init_inputs():
    return [150_000, 1.5]
"""


def test_a_problem_larger_than_memory_imports_at_its_own_sizes(tmp_path):
    (tmp_path / "7_Big Product.py").write_text(PROBLEM)
    task = from_kernelbench(tmp_path / "7_Big Product.py", dtype="fp16").task
    assert (task.name, task.dtype) == ("7_Big_Product", torch.float16)
    assert task.shapes == ({"M": 64, "K": 150_000, "N": 150_000},)
    assert "* 1.5" in task.source


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("def get_inputs", "def inputs", ": this is not a KernelBench problem: it does not define get_inputs"),
        ("self.slope = slope", "self.slope = = slope", ":7: syntax error"),
        ("self.slope = slope", "self.slope = slop", ":7: raised NameError"),
        ("* self.slope", "* self.slop", ":10: the module's forward raised AttributeError"),
    ],
)
def test_a_broken_problem_is_reported_at_its_line(old, new, cause, tmp_path):
    (tmp_path / "problem.py").write_text(PROBLEM.replace(old, new))
    with pytest.raises(InputError, match=f"problem.py{cause}"):
        from_kernelbench(tmp_path / "problem.py")


def test_a_size_that_is_a_sum_of_others_is_declared_as_one():
    joined = Projected(lambda s, z, x: torch.cat([z, x], 1) @ s.mix, mix=parameter(96, 7))
    assert 'mix: {type: "bf16[K+N, P]"' in from_module(joined, torch.randn(10, 48), dtype="bf16").task.text


class Rotating(nn.Module):
    def forward(self, x, rope, *, extras=None, scale=1.0):
        cos, sin = rope
        return (x * cos + x.flip(-1) * sin) * scale + extras["shift"][0]


def test_keyword_arguments_and_each_tensor_of_a_tuple_or_dict_are_inputs():
    x, cos, sin, shift = torch.randn(4, 6, 10)
    task = from_module(Rotating(), [x, (cos, sin)], {"scale": 0.5, "extras": {"shift": [shift]}}).task
    assert [entry.name for entry in task.inputs] == ["x", "rope_0", "rope_1", "scale", "extras_shift_0"]
    expected = Rotating()(x, (cos, sin), extras={"shift": [shift]}, scale=0.25)
    torch.testing.assert_close(task.reference(x, cos, sin, 0.25, shift)[0], expected)


@pytest.mark.parametrize(
    ("signature", "inputs", "names"),
    [
        ("x, rope", "{'rope': (a, b), 'x': x}", ["rope_0", "rope_1", "x"]),
        ("x, *, rope", "[x, {'rope': (a, b)}]", ["x", "rope_0", "rope_1"]),
        ("x, rope", "[x], {'rope': [a, b]}", ["x", "rope_0", "rope_1"]),
        ("rope, x", "[(a, b), {'x': x}]", ["rope_0", "rope_1", "x"]),
        ("x, rope", "[x, {0: a, 1: b}]", ["x", "rope_0", "rope_1"]),
    ],
)
def test_a_problem_gives_keyword_arguments_as_a_dict(signature, inputs, names, tmp_path):
    (tmp_path / "problem.py").write_text(f"""\
import torch

class Model(torch.nn.Module):
    def __init__(self, *, slope):
        super().__init__()
        self.slope = slope

    def forward(self, {signature}):
        return x * rope[0] + rope[1] * self.slope

def get_inputs():
    x, a, b = torch.randn(3, 8, 12)
    return {inputs}

def get_init_inputs():
    return [[], {{"slope": 1.5}}]
""")
    task = from_kernelbench(tmp_path / "problem.py").task
    assert [entry.name for entry in task.inputs] == names
    assert "* 1.5" in task.source


class Attending(nn.Module):
    def forward(self, q, k):
        return functional.scaled_dot_product_attention(q, key=k, value=k)


@pytest.mark.parametrize(
    ("module", "inputs"),
    [
        (Attending(), [torch.empty(2, 3, 50, 8), torch.empty(2, 3, 70, 8)]),
        (nn.MultiheadAttention(24, 3, batch_first=True), [torch.empty(2, n, 24) for n in (50, 70, 70)]),
    ],
)
def test_attention_is_imported_with_a_notice_of_the_scores_that_a_program_must_write(module, inputs):
    (notice,) = [notice for notice in from_module(module, inputs).notices if "attention" in notice]
    assert "all 21,000 scores" in notice


def test_each_problem_imports_the_files_beside_it(tmp_path):
    problem = """
import torch
from its_layers import activation
class Model(torch.nn.Module):
    def forward(self, x, w): return activation(x @ w)
def get_inputs(): return [torch.randn(8, 16), torch.randn(16, 24)]
def get_init_inputs(): return []
"""
    for name in ("relu", "tanh"):
        (folder := tmp_path / name).mkdir()
        (folder / "its_layers.py").write_text(f"from torch import {name} as activation")
        (folder / "problem.py").write_text(problem)
        assert f"{name}(" in from_kernelbench(folder / "problem.py").task.text
