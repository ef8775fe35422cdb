# Functions that every program in this folder may call. A bias that a layer lacks arrives as the number 0.


def rotate(x, cos, sin):
    head = 2 * cos.shape[-1]
    low, high = halves(x, head)
    c, s = table(cos), table(sin)
    return join(low * c - high * s, high * c + low * s, head)


def unrotate(d, cos, sin):
    head = 2 * cos.shape[-1]
    low, high = halves(d, head)
    c, s = table(cos), table(sin)
    return join(low * c + high * s, high * c - low * s, head)


def head_rstd(x, gain, eps):
    return rsqrt(group_mean(x * x, gain.shape[0]) + eps)


def through_norm(d, hidden, gain, rstd, overlap, d_stream):
    # RMSNorm's backward pass. `overlap` is each row's sum of d * n * g.
    r, g = per_row(rstd), per_column(gain)
    n = tile(hidden) * r
    d_hidden = tile(d_stream) + (d * g - n * (per_row(overlap) / gain.shape[0])) * r
    return store(d_hidden, dtype=hidden.dtype), n * g, column_sum(d * n)


def least_gate():
    # `up` is not stored: the backward pass divides SwiGLU's output by the gate, which therefore may not be zero.
    # This is 2^-60. It leaves half of bf16's exponents to `up`.
    return 8.673617379884035e-19


def side_by_side(gate):
    # One tensor for the gradients of the gate and of `up`, so that one product gives both weights' gradients.
    width = gate.shape[-1]
    both = empty(gate.shape[0], 2 * width, dtype=gate.dtype)
    return both, both[:, :width], both[:, width:]


def store_split(x, total, rest):
    # An fp32 number as two halves: `total` is its rounding, and `rest` what that left out.
    return store(x, into=total), store(x - cast(x, total.dtype), into=rest)
