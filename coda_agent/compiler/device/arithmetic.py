"""The lowering of each map that is more than one operator, under the map's own name. Both back ends call these.

They are accurate to a few fp32 ulps, and use no `libdevice` or inline assembly, which the interpreter lacks.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from coda_agent import mixing

LOG2_E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
LOW_STEP, HIGH_STEP = tl.constexpr(mixing.LOW_STEP), tl.constexpr(mixing.HIGH_STEP)
FIRST_FACTOR, SECOND_FACTOR = tl.constexpr(mixing.FIRST_FACTOR), tl.constexpr(mixing.SECOND_FACTOR)

INSTRUCTIONS: dict[str, tuple[float, float]] = {}


def instructions(alu: float, sfu: float = 0) -> Callable[[Any], Any]:
    """Tells the planner what a map costs for each element, on the ALU and on the special-function unit.

    A map that does not say takes one ALU instruction.
    """

    def declare(function: Any) -> Any:
        INSTRUCTIONS[function.__name__] = alu, sfu
        return function

    return declare


@triton.jit
def widen(x):
    """A value from memory, as arithmetic wants it. Booleans are kept in memory as int8."""
    if x.dtype.is_floating():
        return x.to(tl.float32)
    elif x.dtype == tl.int8:
        return x != 0
    else:
        return x


@triton.jit
def narrow(x, dtype: tl.constexpr):
    if dtype.is_floating():
        return x.to(tl.float32).to(dtype)
    elif dtype == tl.int8:
        return (x != 0).to(tl.int8)
    else:
        return x.to(dtype)


@triton.jit
def round_to_fp8(x, beyond, FRACTION_BITS: tl.constexpr, LEAST_NORMAL: tl.constexpr, LARGEST: tl.constexpr):
    """To the nearest, ties to even. The conversion instruction needs sm_89, and saturates where PyTorch may not."""
    size = minimum(tl.abs(x), 2 * LARGEST)
    binade = (maximum(size, LEAST_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = binade * (1 << (23 - FRACTION_BITS))  # its last bit is worth one step of the format
    rounded = (size + shift) - shift
    rounded = tl.where(rounded > LARGEST, beyond, rounded)
    return tl.where(x.to(tl.int32, bitcast=True) < 0, rounded * -1.0, rounded)


@instructions(alu=9)
@triton.jit
def fp8_e4m3(x, beyond):
    return round_to_fp8(x, beyond, 3, 0.015625, 448.0)


@instructions(alu=9)
@triton.jit
def fp8_e5m2(x, beyond):
    return round_to_fp8(x, beyond, 2, 0.00006103515625, 57344.0)


@triton.jit
def dot(a, b, accumulator, precision: tl.constexpr):
    return tl.dot(a, b, accumulator, input_precision=precision)


@triton.jit
def minimum(x, y):
    return tl.minimum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(x, y):
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@instructions(alu=20)
@triton.jit
def quotient(x, divisor):
    """Rounds down, as Python does; Triton rounds toward zero. The divisor is positive."""
    return x // divisor - (x % divisor < 0).to(tl.int32)


@instructions(alu=4)
@triton.jit
def sign(x):
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, 0.0))


@instructions(alu=1, sfu=1)
@triton.jit
def exp(x):
    return tl.exp2(x * LOG2_E)


@instructions(alu=35, sfu=1)
@triton.jit
def power(x, y):
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1.0, tl.exp2(y * tl.log2(tl.abs(x))))
    signed = tl.where(tl.floor(y * 0.5) * 2 == y, size, -size)
    return tl.where(x < 0, tl.where(tl.floor(y) == y, signed, float("nan")), size)


@instructions(alu=11, sfu=1)
@triton.jit
def expm1(x):
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    return tl.where(tl.abs(x) < 0.3, x + x * x * (1 / 2 + x * (1 / 6 + x * series)), exp(x) - 1)


@instructions(alu=26, sfu=1)
@triton.jit
def log1p(x):
    total = 1 + x
    # The second factor undoes the rounding of the sum.
    return tl.where((total == 1) | (x == INF), x, tl.log(total) * (x / (total - 1)))


@triton.jit
def sine_of_half_turns(x, OFFSET: tl.constexpr):
    """sin(x + OFFSET * pi), accurate up to |x| of about 1e8. The library's is a page of code for each element."""
    turns = x.to(tl.float64) * 0.3183098861837907 + OFFSET
    whole = tl.floor(turns + 0.5)
    angle = (turns - whole).to(tl.float32) * 3.141592653589793
    square = angle * angle
    series = 1 / 362880 + square * (-1 / 39916800 + square * (1 / 6227020800))
    sine = angle + angle * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * series)))
    return tl.where(whole.to(tl.int64) & 1 == 0, sine, -sine)


@instructions(alu=20)
@triton.jit
def sin(x):
    return sine_of_half_turns(x, 0.0)


@instructions(alu=20)
@triton.jit
def cos(x):
    return sine_of_half_turns(x, 0.5)


@instructions(alu=3, sfu=2)
@triton.jit
def sigmoid(x):
    # A squared rsqrt is two instructions, where a division is about eight.
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@instructions(alu=13, sfu=2)
@triton.jit
def tanh(x):
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.1, series, 2 * sigmoid(2 * x) - 1)


@instructions(alu=4, sfu=2)
@triton.jit
def silu(x):
    return x * sigmoid(x)


@triton.jit
def relu(x):
    return maximum(x, 0.0)


@instructions(alu=4)
@triton.jit
def leaky_relu(x, slope):
    return tl.where(x > 0, x, x * slope)


@instructions(alu=11, sfu=1)
@triton.jit
def elu(x, alpha):
    return tl.where(x > 0, x, alpha * expm1(x))


@instructions(alu=14, sfu=1)
@triton.jit
def gelu(x):
    return x * normal_cdf(x)


@instructions(alu=7, sfu=2)
@triton.jit
def gelu_tanh(x):
    return x * sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))


@instructions(alu=30, sfu=2)
@triton.jit
def softplus(x):
    return relu(x) + log1p(exp(-tl.abs(x)))


@instructions(alu=9, sfu=2)
@triton.jit
def mish(x):
    # With e = exp(x), tanh(log(1 + e)) is n / (n + 2) for n = e * (e + 2). It is 1 in fp32 well before x = 20.
    e = exp(minimum(x, 20.0))
    n = e * (e + 2)
    return x * (n / (n + 2))


@instructions(alu=4)
@triton.jit
def hardsigmoid(x):
    return minimum(relu(x + 3), 6.0) * (1 / 6)


@instructions(alu=4)
@triton.jit
def hardswish(x):
    return x * hardsigmoid(x)


@triton.jit
def erfc(z):
    """For z >= 0, to within 1.4e-7: a minimax fit of log2(erfc(z)) / z. It is a third of the library's code."""
    fit = -1.90687207e-3 + z * (-7.71755332e-4 + z * (2.20776294e-4 + z * -1.81992073e-5))
    return tl.exp2(z * (-1.62791309 + z * (-0.918342129 + z * (-0.148874477 + z * (0.0291887871 + z * fit)))))


@instructions(alu=13, sfu=1)
@triton.jit
def normal_cdf(x):
    tail = 0.5 * erfc(tl.abs(x) * 0.7071067811865476)
    return tl.where(x > 0, 1 - tail, tail)


@instructions(alu=14, sfu=1)
@triton.jit
def erf(x):
    square, size = x * x, 1 - erfc(tl.abs(x))
    series = x * (1.128379167 + square * (-0.376126389 + square * (0.112837917 - square * 0.0265)))
    return tl.where(square < 0.06, series, tl.where(x < 0, -size, size))


@triton.jit
def feistel(left, right, FACTOR: tl.constexpr):
    product = left.to(tl.uint64) * FACTOR
    return (product >> 32).to(tl.uint32) ^ right, product.to(tl.uint32)


@triton.jit
def mix(left, right):
    left, right = feistel(left, right, FIRST_FACTOR)
    left, right = feistel(left, right, SECOND_FACTOR)
    left, right = feistel(left, right, FIRST_FACTOR)
    return left ^ right


@triton.jit
def dropout_keys(seed, p):
    """The part of dropout's generator that all elements share. `primitives/dropout.py` defines the generator."""
    lower, upper = seed.to(tl.uint32), (seed.to(tl.int64) >> 32).to(tl.uint32)
    offset = mix(lower ^ HIGH_STEP, upper)
    return offset, mix(offset ^ upper, lower), tl.ceil(p * 65536.0 - 0.5).to(tl.uint32)


@triton.jit
def kept_half(keys, counter, side):
    """The last bit of `side` chooses a half of the counter's hash."""
    offset, key, threshold = keys
    if counter.dtype == tl.int64:
        key += (counter >> 32).to(tl.uint32) * HIGH_STEP
    word = mix(counter.to(tl.uint32) * LOW_STEP + offset, key)
    return tl.where(side & 1 == 0, word & 0xFFFF, word >> 16) >= threshold


@instructions(alu=6)
@triton.jit
def kept(keys, index):
    return kept_half(keys, index >> 1, index)
