"""ATen operators written in terms of simpler ones. They run under the tracer, on meta tensors.

PyTorch's own decompositions serve for the rest. These are for where it has none, or where its own would give a
worse program.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_agent.graph.nodes import CannotRewrite
from coda_agent.primitives.reductions import MAX_TOP


def _distances(left: Tensor, right: Tensor) -> Tensor:
    a, b = (side.float().square().sum(-1, keepdim=True) for side in (left, right))
    return (a + b.mT - 2 * (left @ right.mT).float()).clamp(min=0).sqrt().to(left.dtype)


def _add_product(bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    result = left @ right * alpha
    if isinstance(beta, torch.SymFloat):  # at a `beta` of 0, PyTorch ignores the bias, even where that is NaN
        return result + torch.where(torch.full((), beta) == 0, 0.0, bias * beta)
    return result if beta == 0 else result + bias * beta


def _pooled(x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], largest: bool) -> Tensor:
    if any(padding):
        margins = [padding[-1]] * 2 + [padding[0]] * 2
        x = torch.nn.functional.pad(x, margins, value=-math.inf if largest else 0.0)
    for dim, width, step in zip((-2, -1), [*kernel] * 2, [*(stride or kernel)] * 2, strict=False):
        windows = x.unfold(dim, width, step)
        if width == step:
            x = windows.amax(-1) if largest else windows.mean(-1)
        elif largest:  # windows that overlap or leave gaps are no reshape, but each place in them is a slice
            x = functools.reduce(torch.maximum, windows.unbind(-1))
        else:
            x = (functools.reduce(torch.add, (part.float() for part in windows.unbind(-1))) / width).to(x.dtype)
    return x


def _filled_out(x: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], fill: float) -> Tensor:
    """With its last windows made whole, for `ceil_mode`."""
    if any(padding) or list(stride or kernel) != list(kernel):
        raise CannotRewrite("pooling with `ceil_mode` whose windows overlap, leave gaps or are padded")
    return torch.nn.functional.pad(x, [0, -x.shape[-1] % kernel[-1], 0, -x.shape[-2] % kernel[0]], value=fill)


def _max_pool(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    if max(dilation) > 1:
        raise CannotRewrite("pooling with dilation")
    x = _filled_out(x, kernel, stride, padding, -math.inf) if ceil_mode else x
    pooled = _pooled(x, kernel, stride, padding, largest=True)
    return pooled, torch.empty_like(pooled, dtype=torch.int64)


def _avg_pool(x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), *options: Any) -> Tensor:
    ceil_mode, count_padding, divisor = list(options) + [False, True, None][len(options) :]
    if divisor or (any(padding) and not count_padding):
        raise CannotRewrite("pooling with a divisor other than the window's size")
    if ceil_mode:
        filled = (_filled_out(part, kernel, stride, padding, 0.0) for part in (x.float(), torch.ones_like(x).float()))
        return torch.div(*(_pooled(part, kernel, stride, padding, largest=False) for part in filled)).to(x.dtype)
    return _pooled(x, kernel, stride, padding, largest=False)


def _adaptive(pool: Callable[..., Any], x: Tensor, sizes: Sequence[int]) -> Any:
    if x.shape[-2] % sizes[0] or x.shape[-1] % sizes[1]:
        raise ValueError("adaptive pooling needs windows of one size")
    return pool(x, [x.shape[-2] // sizes[0], x.shape[-1] // sizes[1]])


def _index_put(x: Tensor, indices: Sequence[Tensor], value: Tensor, accumulate: bool = False) -> Tensor:
    if len(indices) > 1 or indices[0].dtype != torch.bool or value.numel() > 1 or accumulate:
        raise CannotRewrite("an assignment at computed indices")
    return torch.where(indices[0][(..., *[None] * (x.ndim - indices[0].ndim))], value, x)


def _scatter(x: Tensor, dim: int, index: Tensor, value: Any, add: bool = False, reduce: str | None = None) -> Tensor:
    if index.shape[dim] > MAX_TOP or reduce not in (None, "add"):
        raise CannotRewrite(f"a `scatter` that multiplies, or of more than {MAX_TOP} elements a row")
    places = torch.arange(x.shape[dim])[(..., *[None] * (x.ndim - 1 - dim % x.ndim))]
    for slot in range(index.shape[dim]):
        new = value.narrow(dim, slot, 1) if isinstance(value, Tensor) and value.ndim else value
        x = torch.where(places == index.narrow(dim, slot, 1), x + new if add or reduce else new, x)
    return x


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))
    if offset or x.shape[-2] != x.shape[-1]:
        raise CannotRewrite("a `diagonal` other than the main one of a square")
    counter = torch.arange(x.shape[-1])
    return torch.where(counter[:, None] == counter, x, 0).sum(-1)


def _eye(rows: int, columns: int | None = None, dtype: Any = None, **_: Any) -> Tensor:
    ones = torch.arange(rows)[:, None] == torch.arange(columns or rows)
    return torch.empty(ones.shape, dtype=dtype).copy_(ones)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    stride, padding, _, transposed, _, groups = options
    if weight.shape[2:].numel() > 1 or max(stride) > 1 or any(padding) or transposed or groups > 1:
        raise CannotRewrite("a convolution that is not pointwise")
    return torch.nn.functional.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def _embed(x: Tensor, part: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
    result = x.clone()
    part(result).copy_(value)
    return result


def _slice_backward(grad: Tensor, sizes: Sequence[int], *bounds: int) -> Tensor:
    return _embed(grad.new_zeros(sizes), lambda x: torch.ops.aten.slice(x, *bounds), grad)


def _select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    return _embed(grad.new_zeros(sizes), lambda x: x.select(dim, index), grad)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    for shift, dim in zip(shifts, dims, strict=True):
        cut = -shift if abs(shift) < x.shape[dim] else -shift % x.shape[dim]
        x = torch.cat(x.tensor_split([cut], dim)[::-1], dim)
    return x


def _flip(x: Tensor, dims: Sequence[int]) -> Tensor:
    for dim in dims:
        if x.shape[dim] > 2:
            raise CannotRewrite("a `flip` of more than two elements")
        x = torch.stack(x.unbind(dim)[::-1], dim)
    return x


def _round(x: Tensor) -> Tensor:
    """A tie goes to the even side."""
    nearest = (x.float() + 0.5).floor()
    return torch.where(nearest - x == 0.5, nearest - nearest % 2, nearest).to(x.dtype)


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    gap = torch.where(a == b, 0.0, (a.float() - b.float()).abs())  # which for two equal infinities is not NaN
    return (torch.maximum(a, b) + torch.nn.functional.softplus(-gap)).to(torch.result_type(a, b))


def _complex(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imaginary), -1))


def _parts(z: Any) -> tuple[Any, Any]:
    if not isinstance(z, Tensor):
        return z.real, z.imag
    return tuple(torch.view_as_real(z).unbind(-1)) if z.is_complex() else (z, 0)  # type: ignore[return-value]


def _complex_product(left: Any, right: Any) -> Tensor:
    (a, b), (c, d) = _parts(left), _parts(right)
    return _complex(a * c - b * d, a * d + b * c)


def _complex_exp(z: Tensor) -> Tensor:
    real, angle = _parts(z)
    return torch.polar(real.exp(), angle)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "_assert_async": lambda *_: None,  # of valid inputs, as in `one_hot`
    "_safe_softmax": lambda x, dim, dtype=None: x.softmax(dim),
    "_euclidean_dist": _distances,
    "var_mean": lambda x, dim=None, **options: (x.var(dim, **options), x.mean(dim, options.get("keepdim", False))),
    "addmm": _add_product,
    "baddbmm": _add_product,
    "addbmm": lambda bias, a, b, **scales: _add_product(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales),
    "addmv": _add_product,
    "mv": lambda matrix, vector: (matrix @ vector[:, None])[:, 0],  # still a product, if the matrix is an expert's
    "max_pool2d_with_indices": _max_pool,
    "avg_pool2d": _avg_pool,
    "_adaptive_avg_pool2d": functools.partial(_adaptive, _avg_pool),
    "adaptive_max_pool2d": functools.partial(_adaptive, _max_pool),
    "log_sigmoid_forward": lambda x: (-torch.nn.functional.softplus(-x), x.new_empty(0)),
    "log_sigmoid_backward": lambda grad, x, _: grad * torch.sigmoid(-x),
    "logaddexp": _log_add_exp,
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "index_put": _index_put,
    "scatter": _scatter,
    "scatter_add": functools.partial(_scatter, add=True),
    "slice_backward": _slice_backward,
    "slice_scatter": lambda x, part, *bounds: _embed(x, lambda whole: torch.ops.aten.slice(whole, *bounds), part),
    "select_scatter": lambda x, part, dim, index: _embed(x, lambda whole: whole.select(dim, index), part),
    "select_backward": _select_backward,
    "fma": lambda a, b, c: a * b + c,
    "diagonal": _diagonal,
    "eye": _eye,
    "convolution": _convolution,
    "tan": lambda x: (x.float().sin() / x.float().cos()).to(x.dtype),
    "sinh": lambda x: ((x.float().expm1() - (-x.float()).expm1()) / 2).to(x.dtype),
    "cosh": lambda x: ((x.float().exp() + (-x.float()).exp()) / 2).to(x.dtype),
    "log10": lambda x: x.log() / math.log(10),
    "erfc": lambda x: (1 - x.float().erf()).to(x.dtype),
    "trunc": lambda x: torch.where(x < 0, x.ceil(), x.floor()),
    "round": _round,
    "roll": _roll,
    "flip": _flip,
    "complex": _complex,
}

# The graph has no complex numbers: they are adjacent pairs of real ones.
COMPLEX: dict[str, Callable[..., Any]] = {
    "mul": _complex_product,
    "exp": _complex_exp,
    "index": lambda z, indices: torch.view_as_complex(torch.view_as_real(z)[tuple(indices)]),
    "clone": lambda z, **_: _complex(*_parts(z)),
    "_to_copy": lambda z, **_: _complex(*_parts(z)),
}
