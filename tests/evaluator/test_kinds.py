"""Wrong programs that hide from random inputs, each beside a right one for the same task."""

from dataclasses import dataclass, field

import pytest

from coda_agent.evaluator.judge import Judge
from coda_agent.evaluator.suite import Suite
from coda_agent.tasks import parse_task
from tests.evaluator.examples import outcome, program, task

MASK, C = {"mask": "bool[M, N]"}, {"c": "bf16[M, N]"}
CAUSAL = "torch.ones_like(z, dtype=torch.bool).triu(1)"
STEP = "exp2(maximum(floor(log2(abs(acc))), -6) - 3)"
SPELT_FP8 = f"clamp(floor(acc / {STEP} + 0.5) * {STEP}, -448, 448)"


@dataclass(frozen=True)
class Pair:
    """`reference` has `z = a @ w.T`. `right` and `wrong` are what a block stores, or else whole blocks."""

    reference: str
    right: str
    wrong: list[str]
    shown: str = ""
    extra: dict = field(default_factory=dict)
    dtype: str = "bf16"
    more: str = ""
    returns: str = "y"

    def suite(self):
        body = self.reference if "return " in self.reference else f"return {self.reference}"
        shapes = "{M: 128, N: 128, K: 128}"
        return Suite(task(f"z = a @ w.T\n{body}", self.extra, self.dtype, shapes, self.more), seed=0)

    def source(self, text):
        return program(text if " = " in text else f"y = store({text})", self.returns, self.extra)


def masked(fill, text):
    wrong = [f"where(tile(mask), {text}, {value})" for value in ("0.0", "gelu_tanh(acc)")]
    return Pair(f"F.gelu(z).masked_fill(mask, {fill})", f"where(tile(mask), {text}, gelu(acc))", wrong, "normal", MASK)


HUGE = {
    "a mask of -1e9": masked("-1e9", "-1e9"),
    "a mask of -1e4": masked("-1e4", "-1e4"),
    "a mask of the least value": masked("torch.finfo(z.dtype).min", "-3.3895313892515355e38"),
    "the least value of a wider dtype": Pair(
        "z = z.float()\nreturn z.masked_fill(mask, torch.finfo(z.dtype).min)",
        "y = store(where(tile(mask), -3.4028234663852886e38, acc), dtype=fp32)",
        ["y = store(where(tile(mask), -3.3895313892515355e38, acc), dtype=fp32)"],
        extra=MASK,
    ),
    "a fill that is too small": Pair(
        "z.float().masked_fill(mask, -math.inf).logsumexp(1)",
        "y = row_logsumexp(where(tile(mask), -inf, acc))",
        ["y = row_logsumexp(where(tile(mask), -1e4, acc))"],
        "products near -30000",
        MASK,
    ),
    "a softmax of a row that is all masked": Pair(
        "-z.float().masked_fill(mask, -1e9).log_softmax(1).amax(1)",
        "y = log(row_sumexp(where(tile(mask), -1e9, acc)))",
        [
            "y = log(row_sumexp(where(tile(mask), -inf, acc)))",
            "x = where(tile(mask), -1e9, acc)\ny = row_logsumexp(x) - row_max(x)",
        ],
        "masks that are all True",
        MASK,
    ),
    "a mask of inf, and a clamp": Pair(
        "z.clamp(max=20).masked_fill(mask, math.inf)",
        "where(tile(mask), inf, minimum(acc, 20))",
        ["where(tile(mask), inf, acc)"],
        extra=MASK,
    ),
    "a causal mask": Pair(
        f"z.masked_fill({CAUSAL}, -1e9)",
        "where(column_index() > row_index(), -1e9, acc)",
        ["where(column_index() > row_index(), -1e9, 1.001 * acc)"],
    ),
    "a mask that is added": Pair(
        "F.gelu(z) + c",
        "gelu(acc) + tile(c)",
        ["gelu_tanh(acc) + tile(c)"],
        extra=C,
        more="prepare: |\n  def prepare(c):\n    return {'c': torch.finfo(c.dtype).min * (c > 0)}",
    ),
    "a huge row and a huge column": Pair(
        "z[0] *= 1e8\nz[:, 1] *= 1e8\nreturn z",
        "acc * where(row_index() == 0, 1e8, 1.0) * where(column_index() == 1, 1e8, 1.0)",
        ["acc * where(row_index() == 0, 1e8, 0.0) * where(column_index() == 1, 1e8, 1.0)"],
    ),
    "lost precision beside a mask": Pair(
        "z.masked_fill(mask, -1e9)",
        "where(tile(mask), -1e9, acc)",
        ["where(tile(mask), -1e9, cast(acc, bf16))"],
        extra=MASK,
        dtype="fp32",
    ),
    "an offset": Pair(
        "F.gelu(z).float() + 1e3",
        "y = store(gelu(acc) + 1000.001, dtype=fp32)",
        ["y = store(gelu_tanh(acc) + 1e3, dtype=fp32)"],
    ),
    "a mask in a vector": Pair(
        "z.float().logsumexp(1).masked_fill(mask, -1e9)",
        "s = row_logsumexp(acc)",
        ["s = row_max(acc)"],
        extra={"mask": "bool[M]"},
        returns="where(mask, -1e9, s)",
    ),
}

BRANCHES = {
    "a far clamp": Pair(
        "z.clamp(-448, 448)", "clamp(acc, -448, 448)", ["acc", "minimum(acc, 448)", "clamp(acc, -449, 449)"]
    ),
    "a very far clamp": Pair("(z * z).clamp(max=1e20)", "minimum(acc * acc, 1e20)", ["acc * acc"]),
    "a tiny floor": Pair(
        "z.abs().clamp(min=1e-20).log()", "log(maximum(abs(acc), 1e-20))", ["log(maximum(abs(acc), 1e-21))"]
    ),
    "a narrow band": Pair(
        "torch.where((z - 777).abs() < 0.5, 0, z)", "where(abs(acc - 777) < 0.5, 0.0, acc)", ["acc"], "777"
    ),
    "a branch of the program's own": Pair(
        "z",
        "acc",
        ["minimum(acc, 1e12)", "where(acc == 12345, 0.0, acc)", "where((acc > 900) & (acc < 901), 0.0, acc)"],
    ),
    "an eps": Pair(
        "(z.float().square().sum(1) + 1e-30).rsqrt()",
        "s = row_sum(acc * acc)\nt = row_sum(0 * acc + 1e-30 / w.shape[0])",
        ["s = row_sum(acc * acc)\nt = row_sum(0 * acc)"],
        "zero",
        returns="rsqrt(s + t)",
    ),
    "an eps that is added, and no floor": Pair(
        "z * (z.float().square() + 1e-12).rsqrt()",
        "y = store(acc * rsqrt(acc * acc + 1e-12), dtype=fp32)",
        ["y = store(acc * rsqrt(maximum(acc * acc, 1e-12)), dtype=fp32)"],
    ),
    "a mask of integers that counts nothing": Pair(
        "(z.float() * kept[:, None]).sum(0) / kept.sum().clamp(min=1)",
        "s = column_sum(acc * per_row(kept))\nleast = 1",
        ["s = column_sum(acc * per_row(kept))\nleast = 0"],
        "masks that are all False",
        {"kept": '{type: "int64[M]", values: {below: 2}}'},
        returns="s / maximum(sum(kept), least)",
    ),
    "a tanh that overflows": Pair(
        "50 * torch.tanh(z / 50)",
        "50 * tanh(acc / 50)",
        ["50 * (exp(acc / 25) - 1) / (exp(acc / 25) + 1)"],
        "times 2^10",
    ),
    "a softplus that overflows": Pair(
        "F.softplus(z, 0.01)", "100 * softplus(acc / 100)", ["100 * log1p(exp(acc / 100))"]
    ),
    "a reference that overflows first": Pair("z * (1 / (1 + torch.exp(-z)))", "silu(acc)", ["minimum(silu(acc), 600)"]),
    "a floor that is the whole result": Pair(
        "z.float().abs().amax(1).clamp(min=1e-12) / 448",
        "top = row_max(abs(acc))\nleast = 1e-12",
        ["top = row_max(abs(acc))\nleast = 0.0"],
        "zero",
        returns="maximum(top, least) / 448",
    ),
    "an eps beside a positive input": Pair(
        "z / (v + 1e-8)",
        "acc / (per_column(v) + 1e-8)",
        ["acc / per_column(v)"],
        "`v` times 2^-30",
        {"v": '{type: "bf16[N]", values: positive}'},
    ),
    "a clamp on a learned scale": Pair(
        "z * t.exp().clamp(max=100)",
        "acc * minimum(exp(t), 100)",
        ["acc * exp(t)"],
        "`t` times",
        {"t": '{type: "bf16[1]", values: weight}'},
    ),
    "a test for NaN": Pair(
        "z + torch.where(c.isnan(), 0, c)",
        "acc + where(tile(c) != tile(c), 0.0, tile(c))",
        ["acc + tile(c)"],
        "NaN, inf and -inf in `c`",
        C,
    ),
    "no label counted": Pair(
        "keep = labels != -100\nreturn (z.float().sum(1) * keep).sum() / keep.sum().clamp(min=1)",
        "s = row_sum(acc)\nleast = 1",
        ["s = row_sum(acc)\nleast = 0"],
        "every label ignored",
        {"labels": '{type: "int64[M]", values: {below: N, ignore: -100}}'},
        returns="sum(where(labels != -100, s, 0.0)) / maximum(sum(labels != -100), least)",
    ),
    "a clamp on integers": Pair(
        "z * n.clamp(max=127)", "acc * minimum(tile(n), 127)", ["acc * tile(n)"], extra={"n": "int32[M, N]"}
    ),
}

SCALARS = {
    "a scalar declared 0": Pair("z + beta * c", "acc + beta * tile(c)", ["acc"], "beta=", C | {"beta": 0.0}),
    "an integer declared 0": Pair("z + beta * c", "acc + beta * tile(c)", ["acc"], "`beta` is 1", C | {"beta": 0}),
    "an axis declared 0": Pair("z.float().sum(dim)", "y = column_sum(acc)", ["y = column_max(acc)"], "", {"dim": 0}),
    "an input that beta=0 leaves unread": Pair(
        "torch.addmm(c, a, w.T, beta=beta)",
        "acc + where(beta == 0, 0.0, beta * tile(c))",
        ["acc + beta * tile(c)"],
        "beta=0, `c` full of NaN",
        C | {"beta": 0.5},
    ),
    "a branch on zero": Pair(
        "cap * torch.tanh(z / cap) if cap else z",
        "where(cap == 0, acc, cap * tanh(acc / cap))",
        ["cap * tanh(acc / cap)"],
        "cap=0",
        {"cap": 30.0},
    ),
    "a branch on a number": Pair(
        "z if s > 5000 else s * z", "where(s > 5000, acc, s * acc)", ["s * acc"], "s=10000", {"s": 0.5}
    ),
    "a power of zero": Pair("z.abs() ** p", "abs(acc) ** p", ["exp(p * log(abs(acc)))"], "p=0", {"p": 1.5}),
    "label smoothing, which is never negative": Pair(
        "F.cross_entropy(z.float(), labels, label_smoothing=s, reduction='none')",
        "total = row_logsumexp(acc)\npicked = pick(acc, labels)\nusual = row_mean(acc)",
        ["total = row_logsumexp(acc)\npicked = pick(acc, labels)\nusual = picked"],
        "s=0.",
        {"labels": '{type: "int64[M]", values: {below: N}}', "s": 0.0},
        returns="total - (1 - s) * picked - s * usual",
    ),
    "bounds that never cross": Pair(
        "z.clamp(-s, s)", "maximum(minimum(acc, s), -s)", ["minimum(acc, s)"], "", {"s": 7.0}
    ),
    "a sign": Pair("F.relu(s * z)", "relu(s * acc)", ["s * relu(acc)"], "s=-1", {"s": 2.0}),
    "a slope above one": Pair("F.leaky_relu(z, s)", "leaky_relu(acc, s)", ["maximum(acc, s * acc)"], "s=2", {"s": 0.1}),
    "the program's own value": Pair("s * z", "s * acc", ["where(s == 3.25, 0.0, s * acc)"], "s=3.25", {"s": 0.1}),
}

CASTS = {
    "e4m3": Pair(
        "z.to(torch.float8_e4m3fn).to(a.dtype)", "cast(acc, fp8_e4m3)", ["acc", "cast(acc, fp8_e5m2)"], "`cast`"
    ),
    "e4m3, spelt out": Pair(
        "z.clamp(-448, 448).to(torch.float8_e4m3fn).to(a.dtype)",
        SPELT_FP8,
        [SPELT_FP8.replace("+ 0.5", "+ 0.49"), SPELT_FP8.replace("-6", "-9")],
    ),
    "e5m2, rounded twice": Pair("z.to(torch.float8_e5m2).to(a.dtype)", "cast(cast(acc, bf16), fp8_e5m2)", ["acc"]),
    "ties that may fall either way": Pair(
        "z * c.round()",
        "acc * floor(tile(c) + 0.5)",
        ["acc * floor(tile(c) + where(tile(c) % 1 == 0.5, 1.5, 0.5))"],
        extra=C,
    ),
    "a sum of ties": Pair(
        "(z * (64 * c).round()).float().sum(1)",
        "y = row_sum(acc * floor(64 * tile(c) + 0.5))",
        ["y = row_sum(acc * 64 * tile(c))"],
        extra=C,
    ),
    "int8": Pair(
        "(20 * z).round().clamp(-128, 127).to(torch.int8).to(a.dtype)",
        "clamp(floor(20 * acc + 0.5), -128, 127)",
        ["clamp(20 * acc, -128, 127)", "clamp(floor(20 * acc + 0.5), -127, 127)", "clamp(floor(20 * acc), -128, 127)"],
    ),
    "PyTorch's fake quantization": Pair(
        "torch.fake_quantize_per_tensor_affine(z.float(), 0.05, 0, -128, 127).to(a.dtype)",
        "0.05 * clamp(floor(acc / 0.05 + 0.5), -128, 127)",
        ["clamp(acc, -6.4, 6.35)"],
    ),
    "bf16 in an fp32 task": Pair("z.bfloat16().float()", "cast(acc, bf16)", ["acc", "cast(acc, fp16)"], dtype="fp32"),
    "what fp16 leaves over": Pair("z - z.to(torch.float16)", "acc - cast(acc, fp16)", ["0 * acc"], dtype="fp32"),
}

WRITES = {
    "a cache": Pair(
        "c.copy_(F.gelu(z))\nreturn z",
        "y = store(acc)\nstore(gelu(acc), into=c)",
        ["acc", "y = store(acc)\nstore(gelu_tanh(acc), into=c)"],
        "`c`",
        C,
    ),
    "through .data, and only if a scalar says so": Pair(
        "if s:\n    c.data += s * z\nreturn z",
        "y = store(acc)\naccumulate(s * acc, into=c)",
        ["acc"],
        "`c`",
        C | {"s": 0.0},
    ),
}

PAIRS = HUGE | BRANCHES | SCALARS | CASTS | WRITES


@pytest.mark.parametrize("name", PAIRS)
def test_the_wrong_programs_are_rejected_with_their_input_and_the_right_one_is_accepted(name):
    pair = PAIRS[name]
    suite = pair.suite()
    assert outcome(suite, pair.source(pair.right)).failure is None
    for wrong in pair.wrong:
        failure = outcome(suite, pair.source(wrong)).failure
        assert failure and not failure.ours, wrong
        assert failure.message.startswith("At M=") and pair.shown in failure.message


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["a mask of -1e9", "a tanh that overflows", "e4m3", "e4m3, spelt out", "int8", "a cache"]
)
def test_a_gpu_tells_them_apart_too(name):
    pair = PAIRS[name]
    judge = Judge(parse_task(pair.suite().task.text.replace("128, N: 128, K: 128", "2048, N: 2048, K: 512"), name))
    assert judge.submit(pair.source(pair.right)).failure is None
    assert not judge.submit(pair.source(pair.wrong[0])).correct


@pytest.mark.parametrize(("condition", "shown"), [("s == 2", "s=1."), ("s > 0", "s=0,")])
def test_a_program_may_not_assert_away_a_value_that_the_reference_takes(condition, shown):
    source = program("y = store(s * relu(acc))", extra=["s"]).replace("    with", f"    assert {condition}\n    with")
    failure = outcome(task("return F.relu(s * (a @ w.T))", {"s": 2.0}), source).failure
    assert (failure.line, failure.ours, shown in failure.message) == (2, False, True)


def test_a_program_may_assert_what_the_reference_does():
    source = program("y = store(s * relu(acc))", extra=["s"]).replace("    with", "    assert s > 0\n    with")
    assert outcome(task("assert s > 0\nreturn F.relu(s * (a @ w.T))", {"s": 2.0}), source).failure is None


def test_a_branch_that_no_input_reaches_is_reported():
    reference = task("return torch.tanh(a @ w.T).clamp(max=2)")
    verdict = outcome(reference, program("y = store(maximum(tanh(acc), -3))"))
    assert verdict.correct
    assert ["`clamp` at line 7 of the task's" in verdict.notes[0], "`maximum` at line 3" in verdict.notes[1]] == [
        True
    ] * 2


def test_a_clamp_that_only_a_wide_row_reaches_is_checked():
    reference = task("z = (a @ w.T).float()\nreturn (z.amax(1) / z.square().mean(1).add(1e-6).sqrt()).clamp(max=15)")
    block = "top = row_max(acc)\nsquares = row_mean(acc * acc)"
    assert outcome(reference, program(block, "minimum(top * rsqrt(squares + 1e-6), 15)")).correct
    assert "N=384" in outcome(reference, program(block, "top * rsqrt(squares + 1e-6)")).failure.message


HEADS = """
name: heads
inputs:
  x: bf16[M, D]
  w: {type: "bf16[V, D]", values: weight}
  y: bf16[M, E]
  v: {type: "bf16[V, E]", values: weight}
reference: |
  def reference(x, w, y, v):
      p, q = (x @ w.T).float().log_softmax(1), (y @ v.T).float().log_softmax(1)
      return (q.exp() * (q - p)).sum(1).mean()
shapes: [{M: 128, D: 64, E: 128, V: 256}]
"""
DIVERGENCE = """
def kernel(x, w, y, v):
    with gemm(x, w.T) as acc:
        p = store(acc, dtype={})
    with gemm(y, v.T) as acc:
        q = store(acc, dtype={})
    with tiles(q) as t:
        q_total = row_logsumexp(t)
        p_total = row_logsumexp(tile(p))
    with tiles(q) as t:
        gap = row_sum(exp(t - per_row(q_total)) * (t - tile(p)))
    return mean(gap + p_total - q_total)
"""


@pytest.mark.parametrize(
    ("text", "source"),
    [
        (HEADS, DIVERGENCE),
        (HEADS.replace(", E]", ", 2*D]").replace(" E: 128,", ""), DIVERGENCE),
        (HEADS.replace(".mean()", ".mean() + 1"), DIVERGENCE.replace("return", "return 1 +")),
    ],
    ids=["free widths", "widths that cannot be equal", "beside a constant"],
)
def test_two_heads_must_be_rounded_alike(text, source):
    suite = Suite(parse_task(text, "heads"), seed=0)
    assert outcome(suite, source.format("bf16", "bf16")).failure is None
    assert outcome(suite, source.format("fp32", "fp32")).failure is None
    failure = outcome(suite, source.format("bf16", "fp32")).failure
    assert failure.kind == "rounding" and "x = y, w = v" in failure.message
