"""The primitives mean what their PyTorch namesakes do. Compiled kernels are held to this meaning."""

import math

import pytest
import torch
import torch.nn.functional as F

from coda_agent.primitives import meaning, parse, verify

GENERATOR = torch.Generator().manual_seed(0)
X, G, R, TABLE = (torch.randn(shape, generator=GENERATOR) for shape in [(5, 12), (4,), (5,), (7, 3)])
LABELS, POSITIONS = torch.tensor([3, -100, 0, 11, 5]), torch.tensor([6, 0, 2, 2, 1])
ARGUMENTS = (X, G, R, TABLE, LABELS, POSITIONS, 0.25)
x, g, r, t = X.double(), G.double(), R.double(), TABLE.double()


def value_of(expression, rounded=False):
    source = f"""
def kernel(m, g, r, t, labels, positions, eps):
    with tiles(m) as x:
        y = {expression}
    return y
"""
    return meaning(verify(parse(source), ARGUMENTS), ARGUMENTS, rounded)[0]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("store(where(-0.5 < x <= 1, x, 0))", x.where((x > -0.5) & (x <= 1), 0)),
        ("store(x * per_row(r) + per_column(g))", x * r[:, None] + g.repeat(3)),
        ("store(per_group(g))", g.repeat_interleave(3).expand(5, 12)),
        ("store(table(t, positions))", t[POSITIONS].repeat(1, 4)),
        ("store(pairs(x)[1])", x[:, 1::2]),
        ("store(interleave(pairs(x)[1], 0))", torch.stack([x[:, 1::2], 0 * x[:, :6]], -1).flatten(1)),
        ("store(halves(x, 6)[1])", torch.cat([x[:, 3:6], x[:, 9:]], 1)),
        ("store(join(*halves(x, 4)[::1], 4))", x),
        ("store(group_max(x, 3))", F.max_pool1d(x, 3)),
        ("store((x - group_mean(x, 6)) * rsqrt(group_var(x, 6) + eps))", F.group_norm(x, 2, eps=0.25)),
        ("store(x * (rsqrt(group_mean(x**2, 4) + eps) * per_column(g)))", F.rms_norm(x.view(5, 3, 4), [4], g, 0.25)),
        ("sqrt(group_var(x, 4, correction=1))", x.view(5, 3, 4).std(-1)),
        ("store(x / m.t().contiguous().size(0) + m.size()[0])", x / 12 + 5),
        ("column_logsumexp(x)", x.logsumexp(0)),
        ("where(labels == -100, 0, row_logsumexp(x) - pick(x, labels))", F.cross_entropy(x, LABELS, reduction="none")),
        ("var(row_min(x))", x.amin(1).var(correction=0)),
        (
            "store(where(column_index() > row_index(), -inf, x))",
            x.masked_fill(x.new_ones(5, 12).triu(1) > 0, -math.inf),
        ),
        ("store(x % 0.75 + x // 2 + x**-2 + abs(x) ** 0.3)", x % 0.75 + x // 2 + x**-2 + x.abs() ** 0.3),
        ("store(leaky_relu(x) + elu(x, 2) + clamp(x, max=eps))", F.leaky_relu(x) + F.elu(x, 2) + x.clamp(max=0.25)),
        ("(labels - 4) // 3 + labels % 7", (LABELS - 4) // 3 + LABELS % 7),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_expression_means_what_pytorch_computes(expression, expected):
    torch.testing.assert_close(value_of(expression).flatten(), expected.flatten(), rtol=1e-12, atol=1e-12)


def test_casts_and_stores_round_only_when_asked():
    assert torch.equal(value_of("store(cast(x, fp16), dtype=bf16)"), x)
    assert torch.equal(value_of("store(cast(x, fp16), dtype=bf16)", rounded=True), X.half().bfloat16().double())


def test_accumulating_leaves_the_argument_alone():
    before = X.clone()
    assert torch.equal(value_of("accumulate(x, into=m)"), 2 * x)
    assert torch.equal(X, before)


def test_what_no_output_needs_is_not_computed():
    source = """
def kernel(m):
    with tiles(m) as x:
        unused = store(x)
    with tiles(m) as x:
        also_unused, total = store(x), row_sum(x)
    return total
"""
    program = verify(parse(source), [X])
    assert program.passes == 1
    assert not program.blocks[0].stores
