"""Dropout from a seed and counters: the generator in PyTorch, a function for PyTorch code, and the primitive.

Elements 2i and 2i + 1 of the flattened tensor take the low and the high 16 bits of a keyed hash of i. An element is
kept if its bits reach a threshold. `compiler/device/arithmetic.py` has the same generator for kernels.
"""

import ctypes
import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from coda_agent.errors import GuardError, InputError
from coda_agent.mixing import FIRST_FACTOR, HIGH_STEP, LOW_STEP, SECOND_FACTOR
from coda_agent.primitives import maps
from coda_agent.primitives.builder import Builder
from coda_agent.primitives.ir import Guard, Node, Op, Scalar, Shape, Vector
from coda_agent.primitives.registry import primitive
from coda_agent.primitives.values import Misuse, describe, number_of

LEVELS = 1 << 16
_WORD = 0xFFFFFFFF
_RANGE = "dropout's `p` must be from 0 to 1"


def _mix(left: Tensor, right: Tensor) -> Tensor:
    """Three Feistel rounds like those of Philox (Salmon et al., 2011), each one wide product and one xor."""
    for factor in (FIRST_FACTOR, SECOND_FACTOR, FIRST_FACTOR):
        product = left * factor
        left, right = (product >> 32) ^ right, product & _WORD
    return left ^ right


def kept(index: Tensor, p: float, seed: Tensor) -> Tensor:
    """Whether the elements at these flat indices are kept."""
    seed = seed.long()
    lower, upper = seed & _WORD, (seed >> 32) & _WORD
    offset = _mix(lower ^ HIGH_STEP, upper)
    key = _mix(offset ^ upper, lower)
    low = (((index >> 1) & _WORD) * LOW_STEP + offset) & _WORD
    word = _mix(low, ((index >> 33) * HIGH_STEP + key) & _WORD)
    threshold = math.ceil(ctypes.c_float(p).value * LEVELS - 0.5)  # kernels get `p` in fp32
    return (word >> ((index & 1) << 4)) & (LEVELS - 1) >= threshold


def _mask(seed: Tensor, p: Any, shape: Shape) -> Tensor:
    return kept(torch.arange(math.prod(shape), device=seed.device).view(shape), float(p), seed)


def dropped(x: Tensor, p: float, seed: Tensor) -> Tensor:
    if not 0 <= (p := float(p)) <= 1:
        raise InputError(f"{_RANGE}, not {p}")
    return torch.where(
        _mask(seed.to(x.device).reshape(()), p, x.shape), x * (1 / (1 - p) if p < 1 else 0.0), 0.0
    ).contiguous()


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.p, seed = inputs
    ctx.save_for_backward(seed)


def _spell_out(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Tensor:
    """torch.compile functionalizes its graph. It gets plain arithmetic there, which it fuses with its neighbours."""
    with mode:
        return dropped(*args, **kwargs)


# A `Scalar` may be symbolic, where a `float` may not.
_op = torch.library.custom_op(
    "coda_agent::dropout", dropped, mutates_args=(), schema="(Tensor x, Scalar p, Tensor seed) -> Tensor"
)
_op.register_fake(lambda x, p, seed: x.new_empty(x.shape))
_op.register_autograd(lambda ctx, gradient: (_op(gradient, ctx.p, *ctx.saved_tensors), None, None), setup_context=_save)
_op.register_torch_dispatch(FunctionalTensorMode, _spell_out)


def dropout(x: Tensor, p: float, seed: Tensor | int) -> Tensor:
    """`x / (1 - p)`, with each element set to 0 with probability `p`, by the mask that a program's `dropout` has.

    The mask depends only on `seed`, a one-element integer tensor or an int, and on each element's place in
    `x.flatten()`. The backward pass works it out again, so no mask is stored.
    """
    if isinstance(seed, int | torch.SymInt):
        seed = torch.full((), seed, dtype=torch.int64, device=x.device)
    if not isinstance(seed, Tensor) or seed.numel() != 1 or seed.dtype not in (torch.int32, torch.int64):
        raise InputError("dropout's `seed` must be an int, or an int64 or int32 tensor of one element")
    if not x.is_floating_point():
        raise InputError(f"dropout takes floats, not {x.dtype}")
    if isinstance(p, Tensor):
        raise InputError("dropout's `p` must be a number, not a tensor")
    return _op(x, p, seed)


KEPT = Op("kept", _mask)  # operands: the seed and `p`; attribute: the shape of the whole mask


@primitive("maps", "dropout")
def _dropout(build: Builder, x: Any, p: Any, seed: Any) -> Node:
    """`x / (1 - p)`, with each element set to 0 with probability `p`: the same mask as the task's `dropout`. `seed` is
    a one-element integer tensor, or arithmetic on one, such as `seed + 1`. The mask depends only on the seed and on
    each element's place in the whole of `x`, flattened, so a backward pass repeats it: `dropout(gradient, p, seed)`."""
    rate, given = _rate(build, p), build.operand(seed)
    if given.kind != "int" or not isinstance(given.type, Scalar | Vector) or math.prod(given.shape) != 1:
        hint = "Pass the seed's tensor itself."
        raise Misuse(f"a seed is one integer, but {{it}} is {describe(seed)}", hint, seed)
    if isinstance(type := build.operand(x).type, Vector):
        if isinstance(given.type, Vector):
            given = build.load(build.memory(seed).then("reshape", ()).then("expand", type.shape), build.operand)
        after = given.type.after if isinstance(given.type, Vector) else -1
        mask = build.node(KEPT, (given, rate), Vector("bool", type.shape, after), type.shape)
    else:
        x = build.whole_tile(x, "dropout")
        shape = (build.block("dropout").rows, x.width)
        mask = build.node(KEPT, (build.on_chip(seed), rate), build.tile_type("bool", True, x.width), shape)
    scale = maps.divide(build, 1.0, maps.subtract(build, 1.0, p))  # infinite only where nothing is kept
    return maps.where(build, mask, maps.multiply(build, x, scale), 0.0)


def _rate(build: Builder, p: Any) -> Node:
    if not isinstance(build.operand(p).type, Scalar):
        raise Misuse(f"dropout's `p` is a number or a scalar argument, but {{it}} is {describe(p)}", "", p)
    valid = maps.both(build, maps.greater_equal(build, p, 0), maps.less_equal(build, p, 1))
    if isinstance(valid, Node):
        build.guards.append(Guard(valid, functools.partial(GuardError, _RANGE, "", build.line)))
    elif not number_of(valid):
        raise Misuse(f"{_RANGE}, not {number_of(p)}", "", p)
    return build.operand(maps.as_kind(build, p, "float"))
