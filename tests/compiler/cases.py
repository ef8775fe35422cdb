"""Small programs that between them use every primitive, and a way to check a compiled one against its meaning."""

import math
import re
import textwrap
from dataclasses import dataclass

import torch

from coda_agent.compiler import Target, lower
from coda_agent.primitives import meaning, parse, verify
from coda_agent.primitives.ir import DTYPES
from coda_agent.quantized import quantize

GUARD = 64


@dataclass(frozen=True)
class Case:
    """`inputs` reads like "a: half[M, K]; eps: 0.5". `half` is the dtype under test, and `^T` a transposed storage.

    "half[N, K] as int4/32" is quantized in groups of 32, and "int32[M] below 5" holds 0 to 4.
    """

    inputs: str
    body: str
    multiple: int = 1  # of N
    on_hopper: bool = True

    @property
    def source(self):
        names = ", ".join(entry.split(":")[0].strip() for entry in self.inputs.split(";"))
        return f"def kernel({names}):\n" + textwrap.indent(textwrap.dedent(self.body).strip(), "    ") + "\n"

    def arguments(self, sizes, dtype=torch.bfloat16, device="cpu", seed=0):
        sizes = {**sizes, "N": -(-sizes["N"] // self.multiple) * self.multiple}
        generator = torch.Generator().manual_seed(seed)
        return [draw(entry.split(":")[1].strip(), sizes, dtype, generator, device) for entry in self.inputs.split(";")]


def draw(spec, sizes, half, generator, device):
    match = re.fullmatch(r"(\w+)\[(.*)\](\^T)?(?: below (.+))?(?: as (\w+)(?:/(\d+))?)?", spec)
    if not match:
        return eval(spec, {}, sizes)
    dtype = half if match[1] == "half" else DTYPES[match[1]]
    shape = eval(f"[{match[2]}]", {}, sizes)
    if match[3]:
        shape[-2:] = shape[:-3:-1]
    if dtype.is_floating_point:
        tensor = torch.randn(shape, generator=generator)
        tensor = tensor / math.sqrt(max(sizes["K"], 1)) if re.search(r"N.*K|K.*N", match[2]) else tensor
    else:
        tensor = torch.randint(eval(match[4] or "2", {}, sizes), shape, generator=generator)
    tensor = tensor.to(dtype).to(device)
    if match[5]:
        return quantize(tensor, match[5], int(match[6]) if match[6] else "channel")
    return tensor.mT if match[3] else tensor


def run_guarded(executable, arguments):
    """Run with every allocation poisoned and fenced, so that a missed or stray write shows."""
    fences = []

    def allocate(shape, dtype, device):
        poison = math.nan if dtype.is_floating_point else 1 if dtype == torch.bool else -12345
        whole = torch.full((math.prod(shape) + 2 * GUARD,), poison, dtype=dtype, device=device)
        fences.extend((fence, fence.clone()) for fence in (whole[:GUARD], whole[-GUARD:]))
        return whole[GUARD:-GUARD].view(shape)

    outputs = executable.run(arguments, allocate)
    for fence, before in fences:
        torch.testing.assert_close(fence, before, rtol=0, atol=0, equal_nan=True)
    return outputs


def assert_matches_meaning(source, arguments, backend=None, plans=None):
    """Each element is within a rounding of its dtype, plus fp32's error in sums of its output's size."""
    program = verify(parse(source), arguments)
    device = next(argument.device for argument in arguments if isinstance(argument, torch.Tensor))
    expected = meaning(program, arguments, rounded=True)
    executable = lower(program, arguments, Target.of(device), backend, plans=plans)
    outputs = run_guarded(executable, arguments)
    # A 16-bit store that rounds the other way is a whole ulp off, and later blocks carry that on.
    carried = program.passes > 1 and any(s.target.dtype.itemsize == 2 for b in program.blocks[:-1] for s in b.stores)
    for output, wanted, declared in zip(outputs, expected, program.outputs, strict=True):
        assert (output.shape, output.dtype) == (declared.shape, declared.dtype)
        if not output.is_floating_point():
            assert torch.equal(output, wanted)
            continue
        finite = wanted[wanted.isfinite()]
        scale = finite.square().mean().sqrt().item() if finite.numel() else 0.0
        rtol = 1.01 * torch.finfo(output.dtype).eps + 1e-4
        atol = scale * (4e-3 if carried else 1e-4) + torch.finfo(output.dtype).tiny
        torch.testing.assert_close(output.double(), wanted, rtol=rtol, atol=atol, equal_nan=True)
    return executable


AW = "a: half[M, K]; w: half[N, K]"
BARE = "with gemm(a, w) as acc:\n    y = store(acc)\nreturn y"
STATISTICS = ("sum", "mean", "max", "min", "var", "logsumexp")
EXACT = "floor(tile(z) * 4) + 0 * acc"


def epilogue(*lines, inputs="", **options):
    *inside, last = lines
    body = "\n".join(["with gemm(a, w.T) as acc:", *(f"    {line}" for line in inside), last])
    return Case(AW + (f"; {inputs}" if inputs else ""), body, **options)


def each(template, names):
    return ", ".join(template.format(name) for name in names)


def stored(*expressions, **options):
    return epilogue(f"out = {each('store({})', expressions)},", "return out", **options)


def every_reduction(name, value="acc", payload="", **options):
    """One statistic of rows, columns, groups within a tile, groups across tiles, and a whole vector."""
    x = f"x, {payload}" if payload else "x"
    return epilogue(
        f"x = {value}",
        f"rows, columns = row_{name}({x}), column_{name}({x})",
        f"narrow, wide = store(group_{name}({x}, 16), dtype=fp32), group_{name}({x}, 272)",
        f"return rows, columns, narrow, wide, {name}(rows{', -rows' if payload else ''})",
        **options,
    )


CASES = {
    "k_major": Case("a: half[M, K]; w: half[K, N]^T", BARE),
    "n_major": Case("a: half[M, K]; w: half[K, N]", BARE),
    "m_major": Case("a: half[8 * (M // 8 + 1), K]^T; w: half[K, N]^T", BARE),
    "both_transposed": Case("a: half[8 * (M // 8 + 1), K]^T; w: half[K, N]", BARE),
    "leading_dimensions": Case(
        "a: half[2, 3, M // 4, K]; w: half[N, K]; r: fp32[2, 3, M // 4]; t: half[M // 4, N]",
        """
        with gemm(a, w.T) as acc:
            y, total = store(acc * per_row(r) + table(t)), row_sum(acc)
        return y, total
        """,
    ),
    "batched": Case(
        "a: half[3, M, K]; w: half[3, K, N]; u: half[N, K]; x: half[3, M, N]",
        """
        with gemm(a @ w + a @ u.T) as acc:
            y, across, down = store(acc + tile(x)), row_max(acc), column_sum(acc)
        return y, across, down
        """,
    ),
    "two_accumulators": Case(
        f"{AW}; u: half[N, K]; r: fp32[M]",
        """
        with gemm(a, w.T, u.T) as (gate, up):
            out = store(gate), store(up), store(silu(gate * per_row(r)) * up)
        return out
        """,
    ),
    "two_n_major_accumulators": Case(
        "a: half[M, K]; w: half[K, N]; u: half[K, N]",
        "with gemm(a, w, u) as (x, y):\n    out = store(x - 2 * y)\nreturn out",
    ),
    "three_accumulators": Case(
        f"{AW}; u: half[K, N]; v: half[N, K]",
        "with gemm(a, w.T, u, v.T) as (x, y, z):\n    out = store(x * y - z)\nreturn out",
    ),
    "sums_of_products": Case(
        f"{AW}; c: half[M, 24]; d: half[24, N]; e: half[N, 24]",
        "with gemm(a @ w.T + c @ d, c @ e.T) as (x, y):\n    out = store(x), store(x + y)\nreturn out",
    ),
    "two_blocks": Case(
        f"{AW}; x: half[M, N]; g: half[N]; u: half[K, N]; eps: 0.01",
        """
        with gemm(a, w.T) as acc:
            h = acc + tile(x)
            scaled, squares = store(h * per_column(1 + g)), row_sum(square(h))
        rstd = rsqrt(squares / x.shape[1] + eps)
        with gemm(scaled, u.T) as acc:
            y = store(acc * per_row(rstd))
        return y, rstd
        """,
    ),
    "tile_inputs": stored(
        "acc * tile(x) + tile(y)", "acc + tile(z)", inputs="x: half[M, N]; y: half[M, N]; z: half[M, N]^T"
    ),
    "fp32_tile": epilogue("y = store(acc + tile(x) * s, dtype=fp32)", "return y", inputs="x: fp32[M, N]; s: half[]"),
    "inputs_read_after_they_are_overwritten": epilogue(
        "old, other = tile(x), tile(z)",
        "store(acc, into=x), store(old, into=z)",
        "y, total = store(pairs(other)[0] + pairs(old)[1]), row_sum(old * acc)",
        "return x, z, y, total",
        inputs="x: half[M, N]; z: fp32[M, N]",
        multiple=2,
    ),
    "accumulation": epilogue("y = accumulate(acc, into=total)", "return y", inputs="total: fp32[M, N]"),
    "slices_of_one_output": Case(
        AW,
        """
        n = w.shape[0]
        out = empty(a.shape[0], 2 * n + 1, dtype=a.dtype)
        with gemm(a, w.T) as acc:
            store(acc, into=out[:, :n])
            store(-acc, into=out[:, n + 1 :])
        with tiles(a[:, :1]) as t:
            store(t, into=out[:, n : n + 1])
        return out
        """,
    ),
    "exponentials": stored(
        "exp(acc) + exp2(acc)", "expm1(acc)", "log(1 + abs(acc)) + log2(2 + acc**2) + log1p(abs(acc))", "2.0**acc"
    ),
    "roots_and_waves": stored("sqrt(abs(acc) + 1) + rsqrt(acc * acc + 1)", "sin(acc) + cos(3 * acc)", "erf(acc)"),
    "normal_cdf": stored("normal_cdf(acc)"),
    "smooth_activations": stored(*(f"{name}(acc)" for name in ("tanh", "sigmoid", "gelu", "gelu_tanh"))),
    "more_activations": stored(*(f"{name}(acc)" for name in ("softplus", "mish", "hardswish", "elu"))),
    "piecewise_activations": stored(
        "relu(acc) + leaky_relu(acc, 0.2) + hardsigmoid(acc)",
        "clamp(acc, -0.5, 0.75) + minimum(acc, 0) * maximum(acc, 0.25 - acc)",
    ),
    "steps_and_casts": stored(
        "acc + floor(tile(x) * 4) + ceil(tile(x)) * sign(tile(x)) + cast(tile(x) * 3, bf16)",
        "cast(tile(x) * 4, int32) % 3 - (row_index() - 7) // 5",
        "(tile(x) > 0) & ~tile(keep) | (tile(x) <= -1) & (tile(x) != 0.5)",
        inputs="x: half[M, N]; keep: bool[M, N]",
    ),
    "fp8_casts": stored(
        "acc + cast(tile(x) * 64, fp8_e4m3)", "cast(tile(x) / 4096, fp8_e5m2) * 4096", inputs="x: half[M, N]"
    ),
    "dropout": stored(
        "dropout(acc, p, seed) + dropout(1.0, 0.25, seed + 1)", inputs="p: 0.3; seed: int64[] below 2**62"
    ),
    "dropout_of_a_vector": epilogue(
        "y, total = store(acc * per_row(dropout(r, 0.5, seed))), row_sum(acc)",
        "return y, dropout(total, 0.25, seed + 1), dropout(r, 0.5, 3)",
        inputs="r: fp32[M]; seed: int64[1] below 2**62",
    ),
    **{
        f"a_vector_for_each_sequence_of_{name}": Case(
            f"a: half[3, {length}, K]; w: half[N, K]; g: half[3, 2 * N]; s: fp32[3, 1]; t: half[{length}, N]",
            """
            n, length = w.shape[0], a.shape[1]
            with gemm(a, w.T) as acc:
                y = store(acc * tile((1 + g)[:, None, :n]) * per_row(s) + tile(t) + per_group(g[:, None, :1]))
                even, _ = pairs(acc)
                z = store(even * tile(g[:, None, n : n + n // 2]) + table(g[:, : n // 2], row_index() // length))
            return y, z
            """,
            multiple=16,
        )
        for name, length in (("any_length", "M // 3"), ("whole_tiles", "128 * (M // 384 + 1)"))
    },
    "a_computed_operand": Case(AW, "with gemm(1 + a, w.T) as acc:\n    y = store(acc)\nreturn y"),
    "dropout_of_narrower_values": stored(
        "dropout(pairs(acc)[1], 0.5, seed)",
        "dropout(halves(acc, 16)[0], 0.5, 7)",
        "dropout(group_sum(acc, 16), 0.5, seed)",
        inputs="seed: int32[1] below 99",
        multiple=16,
    ),
    "indices": stored("where(column_index() <= row_index(), acc, -inf)", "per_row(r)", inputs="r: fp32[M]"),
    "adjacent_rope": epilogue(
        "x, y = pairs(acc)",
        "c, s = table(cosines, at), table(sines, at)",
        "out = store(interleave(x * c - y * s, y * c + x * s))",
        "return out",
        inputs="cosines: fp32[50, 16]; sines: half[50, 16]; at: int64[M] below 50",
        multiple=32,
    ),
    "narrow_and_wide_stores": epilogue(
        "x, y = pairs(acc)",
        "p, q = pairs(tile(z))",
        "out = store(x * y + per_column(b)), store(interleave(acc * p, q)), row_sum(x)",
        "return out",
        inputs="z: half[M, 2 * N]; b: half[N // 2]",
        multiple=16,
    ),
    **{
        f"rope_in_heads_of_{head}": epilogue(
            "x, y = halves(acc * per_column(g), head)",
            "out = store(join(x * table(c) - y, y * table(c) + x, head))",
            "return out",
            inputs=f"g: half[{head}]; c: half[M, {head // 2}]; head: {head}",
            multiple=head,
            on_hopper=head != 96,
        )
        for head in (4, 8, 64, 96, 128, 256)
    },
    "pairs_meet_halves": epilogue(
        "x, _ = pairs(acc)", "_, y = halves(acc, 32)", "out = store(x + y * pairs(acc)[1])", "return out", multiple=32
    ),
    "row_statistics": epilogue(f"out = {each('row_{}(acc + 3)', STATISTICS)}", "return out"),
    "column_statistics": epilogue(f"out = {each('column_{}(acc + 3)', STATISTICS)}", "return out"),
    "vector_statistics": epilogue(
        "v = row_var(acc, correction=1)",
        f"return {each('{}(v * r)', STATISTICS)}, cast(v / sum(v), bf16)",
        inputs="r: fp32[M]",
    ),
    **{
        f"groups_of_{width}": epilogue(
            f"centred = acc - group_mean(acc, {width})",
            f"y = store(centred * rsqrt(group_var(acc, {width}) + 0.1) * per_column(g))",
            f"pooled = store(group_max(acc, {width}) + group_min(acc, {width}) * group_sum(acc, {width}))",
            f"soft = store(spread(group_logsumexp(acc, {width})))",
            "return y, pooled, soft",
            inputs="g: half[N]",
            multiple=8 * width if width < 8 else width,
            on_hopper=width not in (3, 24),
        )
        for width in (2, 3, 16, 24, 128)
    },
    **{
        f"groups_of_{width}_across_blocks": Case(
            AW,
            f"""
            with gemm(a, w.T) as acc:
                z, peak, spreads = store(acc, dtype=fp32), group_logsumexp(acc, {width}), group_var(acc, {width})
            with tiles(z) as t:
                y = store((t - per_group(peak)) * per_group(rsqrt(spreads)))
            return y, peak
            """,
            multiple=width,
        )
        for width in (8, 264, 512)
    },
    "cross_entropy": epilogue(
        "lse, picked = row_logsumexp(acc), pick(acc, labels, ignore=3)",
        "return lse, picked, mean(where(labels == 3, 0, lse - picked))",
        inputs="labels: int64[M] below N",
    ),
    "no_product": Case(
        "x: half[M, N]; y: fp32[M, N]^T",
        """
        with tiles(x, y) as (s, t):
            out = store(s * t), row_sum(s * s), column_mean(t + 1)
        return out
        """,
    ),
    "combined": Case(
        "y: half[M, 3, N]; weights: fp32[M, 3]; x: half[M, N]",
        """
        with combine(y, weights) as mixed:
            out = store(mixed + tile(x)), row_sum(square(mixed)), column_max(mixed)
        with combine(y) as total:
            plain = store(total)
        return *out, plain
        """,
    ),
    "views": Case(
        "a: half[2, M + 1, K + 8]; w: half[2, K, N // 2]",
        """
        flat = w.permute(1, 0, 2).flatten(1)
        with gemm(a[1, 1:, 8:].unsqueeze(0), flat) as acc:
            y = store(acc)
        return y.squeeze(0).T, y.view(-1)[::3]
        """,
        multiple=16,
    ),
    "every_logsumexp": every_reduction("logsumexp"),
    "sumexp": every_reduction("sumexp"),
    "every_expectation": every_reduction("expectation", payload="acc * tile(z)", inputs="z: half[M, N]"),
    # Rounding must not choose an index, so these rank exact numbers, with many ties.
    "every_argmax": every_reduction("argmax", EXACT, inputs="z: half[M, N]"),
    "argmin": every_reduction("argmin", EXACT, inputs="z: half[M, N]"),
    "every_topk": epilogue(
        f"x = {EXACT}",
        "rows, columns, groups = row_topk(x, 3), column_topk(x, 2, largest=False), group_topk(x, 32, 2)",
        "return *rows, *columns, *groups, *topk(rows[1], 2)",
        inputs="z: half[M, N]",
    ),
    "ranked_integers": epilogue(
        f"x = cast({EXACT}, int64) + {2**40}",
        "out = row_argmax(x), column_argmin(x), store(group_argmax(x, 8)), *row_topk(x, 2)",
        "return out",
        inputs="z: half[M, N]",
    ),
    "router": epilogue(
        f"x = {EXACT}",
        "(values, experts), total = row_topk(x, 8), row_logsumexp(x)",
        "return experts, exp(values - total[:, None]), values / row_sum(values)[:, None]",
        inputs="z: half[M, N]",
    ),
    "gathered": epilogue(
        f"scores, (_, chosen) = store(acc, dtype=fp32), row_topk({EXACT}, 3)",
        "return gather(scores, chosen), gather(b, chosen)",
        inputs="z: half[M, N]; b: half[N]",
    ),
    "statistics_that_share": epilogue(
        "x = where(column_index() // 64 % 3 == row_index() % 3, -inf, acc)",
        "out = row_max(x), row_expectation(x, x), row_sumexp(x), row_expectation(x, per_column(b)), row_logsumexp(x)",
        "return out",
        inputs="b: fp32[N]",
    ),
    **{
        f"ragged_groups_of_{width}": Case(
            AW,
            f"""
            with gemm(a, w.T) as acc:
                centre, spreads = group_mean(acc, {width}), group_var(acc + 3, {width}, correction=1)
                y, kept = store((acc - centre) * rsqrt(spreads)), store(centre, dtype=fp32)
            with gemm(a, w.T) as acc:
                again = store(acc - per_group(centre, {width})), store(group_min(acc, {width}) + tile(kept))
            return y, spreads, *again
            """,
            on_hopper=width != 48,
        )
        for width in (16, 48, 128)
    },
    "entropy": every_reduction("entropy"),
}


LINEAR = "with gemm(a, w.T) as acc:\n    y = store(acc)\nreturn y"
EXPERT_LAYER = """
n = w.shape[1] // 2
with gemm(a, w[:, :n].mT, w[:, n:].mT, experts=ids) as (gate, up):
    hidden = store(silu(gate) * up)
with gemm(hidden, down.mT, experts=ids) as acc:
    y = store(acc, dtype=fp32)  # in 16 bits, one that rounds the other way would reach `out` whole
with combine(y, weights) as mixed:
    out = store(mixed, dtype=a.dtype)
return out
"""
ROUTING = "ids: int64[M // 2, 2] below 5; weights: fp32[M // 2, 2]"

# Quantized weights and experts, which Hopper runs on its swapped kernel.
WEIGHT_CASES = {
    "int4": Case("a: half[M, K]; w: half[N, K] as int4/128", LINEAR),
    "int4_in_small_groups": Case("a: half[M, K]; w: half[N, K] as int4/32", LINEAR),
    "int8": Case("a: half[M, K]; w: half[N, K] as int8", LINEAR),
    "fp8": Case("a: half[M, K]; w: half[N, K] as fp8/64", LINEAR),
    "quantized_with_adapter": Case(
        "a: half[M, K]; w: half[N, K] as int4/64; c: half[M, 24]; d: half[N, 24]; x: half[M, N]",
        """
        with gemm(a @ w.T + c @ d.T) as acc:
            out = store(acc + tile(x)), row_logsumexp(acc), column_sum(acc)
        return out
        """,
    ),
    "quantized_with_broadcasts_and_dropout": Case(
        "a: half[3, 64 * (M // 192 + 1), K]; w: half[N, K] as int8; g: half[3, N]; seed: int64[] below 2**62",
        "with gemm(a, w.T) as acc:\n    y = store(dropout(acc, 0.25, seed) * tile(g[:, None]))\nreturn y",
    ),
    "experts_with_broadcasts_and_dropout": Case(
        f"a: half[M // 2, K]; w: half[5, K, N]; x: half[M // 2, N]; seed: int64[] below 2**62; {ROUTING}",
        "with gemm(a, w, experts=ids) as acc:\n    y = store(dropout(acc, 0.25, seed) * tile(x[:, None]))\nreturn y",
    ),
    "quantized_slices": Case(
        "a: half[M, K]; w: half[3, 2 * N + 3, K] as int4/64",
        """
        n = w.shape[1] // 2 - 1
        with gemm(a, w[1, 3 : n + 3].T, w[2, n + 3 :].T) as (x, y):
            out = store(x * y)
        return out
        """,
    ),
    "quantized_batches": Case(
        "a: half[2, M, K]; w: half[3, N, K] as int8/64",
        "with gemm(a, w[1:].mT) as acc:\n    y = store(acc)\nreturn y",
    ),
    "quantized_padded_heads": Case(
        "a: half[M, K]; w: half[N, K] as fp8",
        "with gemm(a, w.T) as acc:\n    y = store(acc - group_mean(acc, 24))\nreturn y",
        multiple=24,
        on_hopper=False,
    ),
    "experts": Case(f"a: half[M // 2, K]; w: half[5, 2 * N, K]; down: half[5, K, N]; {ROUTING}", EXPERT_LAYER, 64),
    "int4_experts": Case(
        f"a: half[M // 2, K]; w: half[5, 2 * N, K] as int4/64; down: half[5, K, N] as int4/32; {ROUTING}",
        EXPERT_LAYER,
        64,
    ),
    "experts_with_any_epilogue": Case(
        f"a: half[M // 2, 2, K]; w: half[5, K, N]; bias: half[5, N]; x: half[M // 2, 2, N]; {ROUTING}",
        """
        with gemm(a, w, experts=ids) as acc:
            h = (acc + table(bias, ids)) * per_row(weights) + tile(x) + row_index() % 3
            even, odd = pairs(h)
            out = store(even * odd), row_var(h), column_mean(h), column_max(h), group_sum(h, 16)
        return out
        """,
        multiple=16,
    ),
}
