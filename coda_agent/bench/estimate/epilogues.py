"""Random epilogues, from one operation to dozens, each with several ways to divide it among blocks."""

import random
from itertools import cycle, islice
from typing import Any

from coda_agent.bench.estimate.records import Subject

# `{x}` is the latest value and `{y}` any earlier one.
CHEAP = ["{x} * {y}", "{x} + {y}", "relu({x})", "0.5 * {x} - {y}", "clamp({x}, -3, 3)", "where({y} > 0, {x}, 0.0)"]
USUAL = ["silu({x})", "gelu({x})", "gelu_tanh({x})", "tanh({x})", "sigmoid({x}) * {y}", "exp(-abs({x}))", "erf({x})"]
COSTLY = [
    "softplus({x})",
    "log(abs({x}) + 1)",
    "log1p({x} * {x})",
    "expm1({x}) + {y}",
    "sin({x}) * {y}",
    "mish({x})",
    "{x} / (1 + abs({y}))",
    "cast({x}, fp8_e4m3)",
    "{x} * rsqrt(group_mean({x} * {x}, 64) + 1e-6)",
]
LOADS = {"tile": "{dtype}[M, N]", "per_row": "fp32[M]", "per_column": "{dtype}[N]"}
RESULTS = [
    *["store({x})"] * 5,
    "store({x}, fp32)",
    "row_sum({x})",
    "row_max({x})",
    "row_var({x})",
    *["row_logsumexp({x})"] * 2,
    "column_sum({x})",
    "row_argmax({x})",
    "row_expectation({x}, acc0)",
]
LENGTHS = (1, 2, 3, 4, 6, 9, 15)
KINDS = ("bf16", "bf16", "int4", "bf16", "fp32", "tiles", "fp16", "routed", "bf16", "int8", "bf16", "fp8")
# Kinds and lengths come round in turn. The last few are long, since those overflow the instruction cache.
RECIPES = [*islice(zip(cycle(KINDS), cycle(LENGTHS)), 36), *(("bf16", length) for length in (7, 8, 10, 11, 13))]
SHAPE = {"M": 1, "N": 4096, "K": 2048}


def generated(family: str, kind: str, length: int, rng: random.Random) -> tuple[Subject, dict[str, int]]:
    """An epilogue of `length` maps, after a product of that `kind`; and its shape."""
    dtype, count = kind if kind in ("fp16", "fp32") else "bf16", rng.choice((1, 1, 2))
    accumulators, weights = ([f"{stem}{index}" for index in range(count)] for stem in ("acc", "w"))
    inputs, shape = _operands(kind, dtype, weights, rng)
    values, lines = list(accumulators), []

    def assign(expression: str) -> None:
        lines.append(f"v{len(values)} = {expression}")
        values.append(f"v{len(values)}")

    if count > 1:
        assign("acc0 * acc1")
    for load in rng.choices(["per_column"] if kind == "routed" else [*LOADS, "tile"], k=rng.randint(0, 3)):
        inputs[name := f"in{len(inputs)}"] = LOADS[load].format(dtype=dtype)
        assign(f"{values[-1]} {rng.choice('+*')} {load}({name})")
    for maps in rng.choices([CHEAP, USUAL, COSTLY], k=length):
        assign(rng.choice(maps).format(x=values[-1], y=rng.choice(values)))
    kept = [values[-1], *rng.sample(values[:-1], rng.randint(0, min(len(values) - 1, 1 + length // 3, 4)))]
    results = [f"out{index} = {rng.choice(RESULTS).format(x=value)}" for index, value in enumerate(kept)]

    def product(some: list[str]) -> str:
        if kind == "tiles":
            return f"tiles({', '.join(some)})"
        return f"gemm(x, {', '.join(f'{weight}.mT' for weight in some)}{', experts=ids' * (kind == 'routed')})"

    def block(opening: str, names: list[str], body: list[str]) -> list[str]:
        tiles = names[0] if len(names) == 1 else f"({', '.join(names)})"
        return [f"with {opening} as {tiles}:", *(f"    {line}" for line in body)]

    whole, raw, saved = [*lines, *results], *([f"{stem}{index}" for index in range(count)] for stem in ("raw", "saved"))
    stores = [f"{name} = store({value})" for name, value in zip(saved, raw, strict=True)]
    ways = {"unfused": block(product(weights), raw, stores) + block(f"tiles({', '.join(saved)})", accumulators, whole)}
    if count > 1:
        later = block(product(weights[1:]), accumulators[1:], ["acc0 = tile(saved0)", *whole])
        ways["apart"] = block(product(weights[:1]), raw[:1], stores[:1]) + later
    elif len(results) > 1:
        first, second = (block(product(weights), accumulators, [*lines, *some]) for some in (results[:1], results[1:]))
        ways["twice"] = first + second
    ways["fused"] = block(product(weights), accumulators, whole)
    ending = "return " + ", ".join(f"out{index}" for index in range(len(results)))
    programs = {name: "\n    ".join([f"def kernel({', '.join(inputs)}):", *way, ending]) for name, way in ways.items()}
    return Subject(family=family, inputs=inputs, programs=programs), shape


def _operands(kind: str, dtype: str, weights: list[str], rng: random.Random) -> tuple[dict[str, Any], dict[str, int]]:
    if kind == "tiles":
        return dict.fromkeys(weights, "bf16[M, N]"), {"M": 1, "N": SHAPE["N"]}
    inputs: dict[str, Any] = {"x": f"{dtype}[M, K]"}
    weight, shape = {"type": f"{dtype}[N, K]", "values": "weight"}, SHAPE | {"K": rng.choice((1024, 2048, 4096))}
    if kind == "routed":
        inputs["ids"] = {"type": "int32[M, k]", "values": {"experts": "E"}}
        weight["type"], shape = (
            "bf16[E, N, K]",
            SHAPE | {"N": 1024, "E": rng.choice((8, 32, 64)), "k": rng.choice((2, 4))},
        )
        kind = rng.choice(("bf16", "bf16", "int4", "fp8"))
    if kind in ("int4", "int8", "fp8"):
        weight["quantized"] = kind
    return inputs | dict.fromkeys(weights, weight), shape
