"""Mistakes that need a task of their own, because no built-in one has a mask, a cast to fp8, a write or the like."""

from collections.abc import Iterator

from coda_agent.tasks import Task, parse_task

_TASK = """
name: hidden
inputs: {{a: "bf16[M, K]", w: &weight {{type: "bf16[N, K]", values: weight}}, v: *weight, c: "bf16[M, N]", s: 0.0}}
reference: |
  def reference(a, w, v, c, s):
      x, y = a @ w.T, a @ v.T
      {}
shapes: [{{M: 4096, N: 2048, K: 1024}}]
"""
_PROGRAM = "def kernel(a, w, v, c, s):\n    with gemm(a, w.T, v.T) as (x, y):\n        out = {}\n    return out\n"

# Each kind has a reference, and a block with a gap. The first filling is right, and the others are wrong.
_KINDS = {
    "a mistake beside a huge mask": (
        "return F.gelu(x).masked_fill(c > 0, -1e9)",
        "store(where(tile(c) > 0, -1e9, {}))",
        ["gelu(x)", "0.0", "gelu_tanh(x)", "1.001 * gelu(x)"],
    ),
    "a dropped clamp or eps": (
        "return x.clamp(-448, 448) / y.abs().clamp(min=1e-12)",
        "store({})",
        ["clamp(x, -448, 448) / maximum(abs(y), 1e-12)", "x / maximum(abs(y), 1e-12)", "clamp(x, -448, 448) / abs(y)"],
    ),
    "an exp that overflows": (
        "return 50 * torch.tanh(x / 50)",
        "store(50 * {})",
        ["tanh(x / 50)", "expm1(x / 25) / (exp(x / 25) + 1)"],
    ),
    "a scalar of 0 mishandled": (
        "return torch.addmm(c, a, w.T, beta=s)",
        "store(x + {})",
        ["where(s == 0, 0.0, s * tile(c))", "0.0", "s * tile(c)"],
    ),
    "a dropped or wrong cast": (
        "return x.to(torch.float8_e4m3fn).to(a.dtype)",
        "store({})",
        ["cast(x, fp8_e4m3)", "x", "cast(x, fp8_e5m2)"],
    ),
    "a dropped or wrong write": (
        "c.copy_(F.gelu(y)); return x",
        "store(x); {}",
        ["store(gelu(y), into=c)", "unused = y", "store(gelu_tanh(y), into=c)"],
    ),
    "like values rounded unevenly": ("return x - y", "store({})", ["x - y", "cast(x, bf16) - y", "x - cast(y, bf16)"]),
    "a wrong index": (
        "return (x + y).argmax(1)",
        "{}",
        [
            "row_argmax(x + y)",
            "row_argmax(x + y) + 1",
            "row_argmin(x + y)",
            "row_argmax(x + 1.02 * y)",
            "row_argmax(where(x + y == row_max(x + y), column_index(), -1))",
        ],
    ),
    "top-k indices that repeat or are out of order": (
        "return x.topk(4).indices",
        "row_topk(x, 4)[1]{}",
        ["", "[:, :1].expand(-1, 4)", ".reshape(-1, 2, 2).mT.reshape(-1, 4)"],
    ),
    "a softmax that fails on a row that is all masked": (
        "return x.float().masked_fill(c <= 0, -1e9).softmax(1).amax(1)",
        "where(tile(c) <= 0, -1e9, x); out = {}",
        ["1 / row_sumexp(out)", "exp(row_max(out) - row_logsumexp(out))"],
    ),
    "digits lost to cancellation": (
        "return torch.log1p((x.float().softmax(1) * torch.expm1(1e-5 * y.float())).sum(1))",
        "{}",
        ["log1p(row_expectation(x, expm1(1e-5 * y)))", "row_logsumexp(x + 1e-5 * y) - row_logsumexp(x)"],
    ),
}


def hidden_mistakes() -> Iterator[tuple[str, Task, str, dict[str, str]]]:
    """Each kind with its task, its right program, and its wrong ones by what they have in the gap."""
    for kind, (reference, block, (right, *wrong)) in _KINDS.items():
        sources = {filling: _PROGRAM.format(block.format(filling)) for filling in (right, *wrong)}
        yield kind, parse_task(_TASK.format(reference), kind), sources.pop(right), sources
