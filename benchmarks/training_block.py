"""The block between two attention calls, forward and backward, beside torch.compile and its twelve bare products."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from training_common import DEVICE, Programs, Run, Sizes, errors, programs_of, race, sized

from coda_agent import nn

EPS = 1e-6
SIZES = {
    2048: sized(Sizes(batch=8, time=2048, width=2048, ffn=5632, head=128, kv_heads=16)),
    4096: sized(Sizes(batch=8, time=2048, width=4096, ffn=11008, head=128, kv_heads=32)),
}
Tensors = dict[str, Tensor]
Outputs = tuple[Tensor, ...]


def plain(t: Tensors, cos: Tensor, sin: Tensor) -> Outputs:
    """In PyTorch. Given `gate_up` and `qkv`, it uses those concatenated weights, which save launches."""
    stream = t["stream"] + t["attended"] @ t["out"].T
    x = F.rms_norm(stream, stream.shape[-1:], t["gain"], EPS)
    gate, up = (x @ t["gate_up"].T).chunk(2, -1) if "gate_up" in t else (x @ t["gate"].T, x @ t["up"].T)
    stream = stream + (F.silu(gate) * up) @ t["down"].T
    x = F.rms_norm(stream, stream.shape[-1:], t["next_gain"], EPS)
    projected = (x @ t["qkv"].T).chunk(3, -1) if "qkv" in t else [x @ t[name].T for name in "qkv"]
    q, k, v = (y.unflatten(-1, (-1, 2 * cos.shape[-1])) for y in projected)
    c, s = cos[:, None], sin[:, None]
    q, k = (torch.cat([low * c - high * s, high * c + low * s], -1) for low, high in (q.chunk(2, -1), k.chunk(2, -1)))
    return stream, q, k, v


def ours(t: Tensors, cos: Tensor, sin: Tensor) -> Outputs:
    after = nn.AfterAttention(t["out"], t["gain"], t["gate"], t["up"], t["down"])
    before = nn.BeforeAttention(t["next_gain"], t["q"], t["k"], t["v"])
    stream, *qkv = nn.block(t["attended"], t["stream"], after, before, cos, sin, EPS)
    return stream, *(x.transpose(1, 2) for x in qkv)


def draw(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def inputs(s: Sizes) -> tuple[Tensors, Outputs, Outputs]:
    """What is differentiated, the RoPE tables, and the upstream gradients."""
    torch.manual_seed(0)
    shapes = dict.fromkeys(("out", "q", "k", "v"), (s.width, s.width))
    shapes |= {"gate": (s.ffn, s.width), "up": (s.ffn, s.width), "down": (s.width, s.ffn)}
    leaves = {name: draw(*shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
    leaves |= {name: draw(s.width) for name in ("gain", "next_gain")}
    leaves |= {name: draw(s.batch, s.time, s.width) for name in ("attended", "stream")}
    angles = 3 * draw(s.time, s.head // 2)
    heads = [draw(s.batch, s.time, s.width // s.head, s.head) for _ in "qkv"]
    return leaves, (angles.cos(), angles.sin()), (draw(s.batch, s.time, s.width), *heads)


def concatenated(leaves: Tensors) -> Tensors:
    rest = dict(leaves)
    groups = {"gate_up": ("gate", "up"), "qkv": "qkv"}
    return {name: torch.cat([rest.pop(part) for part in parts]) for name, parts in groups.items()} | rest


def step(function: Callable[..., Outputs], leaves: Tensors, tables: Outputs, upstream: Outputs) -> Tensors:
    leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
    outputs = function(leaves, *tables)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream)
    names = ["stream", "queries", "keys", "values", *(f"d_{name}" for name in leaves)]
    return {name: x.detach() for name, x in zip(names, [*outputs, *gradients], strict=True)}


def bare(products: Sequence[tuple[Tensor, Tensor, Tensor]]) -> None:
    for x, weight, d_out in products:
        torch.mm(x, weight.T)
        torch.mm(d_out, weight)
        torch.mm(d_out.T, x)


@cache
def contenders(width: int) -> dict[str, Run]:
    s = SIZES[width]
    leaves, *rest = inputs(s)
    joined, tokens = concatenated(leaves), s.batch * s.time
    products = [(draw(tokens, w.shape[1]), w, draw(tokens, w.shape[0])) for w in joined.values() if w.ndim == 2]
    compiled = torch.compile(plain, dynamic=False, fullgraph=True)
    return {
        "ours": partial(step, ours, leaves, *rest),
        "compile": partial(step, compiled, leaves, *rest),
        "compile-concatenated": partial(step, compiled, joined, *rest),
        "eager": partial(step, plain, joined, *rest),
        "bare": partial(bare, products),
    }


def programs(width: int) -> Programs:
    return programs_of(contenders(width)["ours"])


def prepare(width: int, *names: str) -> None:
    for name in names:
        contenders(width)[name]()


def measure(width: int) -> dict[str, dict[str, Any]]:
    """Eager is timed apart. It draws less power, which would speed up whatever came next."""
    runs = dict(contenders(width))
    eager = {"eager": runs.pop("eager")}
    times = race(runs, rounds=5, burst=0.5, graphed=True)
    return times | race(eager, rounds=2, burst=0.2, graphed=True)


def measure_errors(width: int) -> dict[str, object]:
    leaves, tables, upstream = inputs(SIZES[width])
    wide = {name: leaf.double() for name, leaf in leaves.items()}
    exact = step(plain, wide, tuple(x.double() for x in tables), tuple(x.double() for x in upstream))
    return errors(exact, eager=step(plain, leaves, tables, upstream), ours=step(ours, leaves, tables, upstream))
