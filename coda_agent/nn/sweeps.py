"""The two ways through a head's logits, which never exist whole: a chunk of rows at a time, or a chunk of classes.

Every loss takes its `operands` as an input, a weight and a bias for each of two heads. Cross-entropy lacks the second,
and the KL divergence has the teacher's there. The rows that count are moved to the front, and kernels skip the rest.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from coda_agent.compiler import Kernel
from coda_agent.nn.launching import Launch, kernel
from coda_agent.primitives.lanes import ceil_div, padded

# Each chunk reads and writes the weight's gradient. Over this many rows, the product hides that.
MOST_CHUNK_ROWS = 4096
MOST_CHUNK_CLASSES = 64 * 132  # its tiles then come in whole rounds for Hopper's 132 multiprocessors
MOST_EXPONENT = 50  # of e, either way. The range of bf16 ends at 87, and sums and small probabilities need the rest
TILE_ROWS = 128
ROW_ALIGNMENT = 64  # in logits: their rows start on cache lines, whatever the vocabulary


class Options(NamedTuple):
    ignore_index: int
    soft_cap: float | None = None
    z_loss: float = 0.0
    chunk_rows: int | None = None
    scale: float = 1.0  # of the logits, before any cap
    label_smoothing: float = 0.0


class Head(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None


def columns_of(two_heads: bool, extras: Sequence[str]) -> list[str]:
    """The statistics of a row. The gradients' programs know by their places those that come before the `extras`."""
    if two_heads:
        return ["loss", "student_lse", "teacher_lse", "gap", *extras]
    return ["loss", "top", "picked", "pull", *(["unit", "depth"] if "entropy" in extras else []), *extras]


class _Loss:
    """A loss's programs and their settings. Its gradients are those of the head that has some `wanted` operand."""

    def __init__(self, operands: Sequence[Any], wanted: Sequence[bool], options: Options) -> None:
        self.heads = [Head(*operands[at : at + 3]) for at in (0, 3) if operands[at] is not None]
        self.side, self.options = int(any(wanted[3:])), options
        self.head, self.wanted = self.heads[self.side], wanted[3 * self.side :][:3]
        self.rows, self.classes = len(self.head.x), len(self.head.weight)
        self.name = "kl" if len(self.heads) == 2 else "cross_entropy"
        self.settings: tuple[float | None, ...] = options.scale, options.soft_cap
        if len(self.heads) == 1:
            smoothing = options.label_smoothing
            self.settings += smoothing, smoothing / self.classes, options.z_loss
        self.chunk_rows = options.chunk_rows or _chunk_rows(*self.heads[0].x.shape)

    @property
    def stores_exponentials(self) -> bool:
        """A weight's gradient sums over rows, so it cannot wait for their factors. Smoothing is no such factor."""
        frozen = len(self.heads) == 1 and [*self.wanted] == [True, False, False]
        return frozen and not self.options.label_smoothing

    def program(self, name: str, **choices: str) -> Kernel:
        options = self.options
        capped = "soft_cap" if options.soft_cap is not None else "no_cap" if options.scale == 1 else "scaled"
        return kernel("logits", name, capped=capped, **choices)

    def statistics(self, columns: Sequence[str]) -> Kernel:
        returns = ", ".join(["smoothed" if self.options.label_smoothing else "loss", *columns[1:]])
        keep, keep_pair = ("stored", "stored_pair") if any(self.wanted) else ("not_stored", "pair_not_stored")
        keep = "stored_exponentials" if self.stores_exponentials else keep
        return self.program(self.name, returns=returns, keep=keep, keep_pair=keep_pair)

    def gradient(self, suffix: str, upstream: Tensor) -> Kernel:
        entropy = "with_entropy" if upstream.shape[1] == 2 else "no_entropy"
        whose = "teachers_gradient" if self.side else "students_gradient"
        return self.program(self.name + suffix, entropys_part=entropy, kl_gradient=whose)

    def scratch(self, rows: int, classes: int) -> Tensor:
        return self.head.x.new_empty(rows, ceil_div(classes, ROW_ALIGNMENT) * ROW_ALIGNMENT)


def _chunk_rows(rows: int, width: int) -> int:
    """One chunk, unless three or four need less memory, with their sum that is as large as `2 * width` rows of logits.

    The input's gradient has few tiles and a long K, and is planned for a power of two of rows.
    """
    return min(max(rows if 2 * rows <= 3 * width else padded(ceil_div(rows, 4)), TILE_ROWS), MOST_CHUNK_ROWS)


def _to_front(kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rows in an order that has the kept ones first; each row's place in it, or -1; and how many are kept."""
    seen = kept.cumsum(0)
    order = torch.searchsorted(seen, torch.arange(len(kept), device=kept.device), right=True)
    return order.clamp_(max=len(kept) - 1), (seen * kept).sub_(1), kept.sum()


def by_rows(
    launch: Launch, operands: Sequence[Any], labels: Tensor, share: Tensor | None, extras: str,
    wanted: Sequence[bool], parameter_dtype: torch.dtype, options: Options,
) -> list[Tensor]:  # fmt: skip
    """Each row's statistics and its place, and the gradients of `share` times the sum of the losses.

    The input's gradient has its rows at their places. With no `share` it is left in fp32, to be scaled row by row.
    """
    outputs = rows_outputs(operands, labels, share, extras, wanted, parameter_dtype, options)
    loss, (statistics, _, d_x, d_weight, d_bias) = _Loss(operands, wanted, options), outputs
    order, places, count = _to_front(labels != options.ignore_index)
    labels, step = labels[order], loss.chunk_rows
    d_bias.zero_()
    if not loss.rows:
        d_weight.zero_()
    rest = torch.empty_like(d_weight) if d_weight.dtype == torch.bfloat16 and loss.rows > step else None
    scratches = [loss.scratch(min(loss.rows, step), loss.classes) for _ in loss.heads if any(wanted)]
    shares = (statistics.new_ones(()) if share is None else share).expand(loss.rows, 1)
    program = loss.statistics(columns_of(len(loss.heads) == 2, extras.split()))
    for start in reversed(range(0, loss.rows, step)):
        rows, live = slice(start, start + step), count - start
        heads = [head._replace(x=head.x.index_select(0, order[rows])) for head in loss.heads]
        x, weight, _ = heads[loss.side]
        logits = [scratch[: len(x), : loss.classes] for scratch in scratches]
        given = labels[rows], statistics[rows], shares[rows], live
        if loss.stores_exponentials:
            _frozen_chunk(launch, loss, program, heads[0], logits[0], d_x[rows], *given)
            continue
        found = launch(program, *sum(heads, ()), *[*logits, None, None][:2], labels[rows], live, *loss.settings)
        torch.stack(found, 1, out=statistics[rows])
        if not logits:
            continue
        d_logits = launch(loss.gradient("_of_stored", shares), *logits, *given, *loss.settings)
        if loss.wanted[0]:
            launch(kernel("input_gradient"), d_logits, weight, d_x[rows], live)
        if loss.wanted[1]:
            _add_product(launch, d_logits, x, d_weight, rest, live, first=rows.stop >= loss.rows, last=start == 0)
        if loss.wanted[2]:
            d_bias += launch(kernel("bias_gradient"), d_logits, live)
    return [torch.where(places[:, None] < 0, 0.0, statistics[places]), places, d_x, d_weight, d_bias]


def _frozen_chunk(
    launch: Launch, loss: _Loss, program: Kernel, head: Head, scratch: Tensor, d_x: Tensor,
    labels: Tensor, statistics: Tensor, shares: Tensor, live: Tensor,
) -> None:  # fmt: skip
    """The statistics and the input's gradient, in two products with no pass between them.

    The first stores `exp(logits - origin)`, and the second normalizes each row. Any origin near the largest logit keeps
    those in range, and the label's logit nearly always is. Where it was not, the first product runs again.
    """
    origin = launch(loss.program("labels_logit"), head.x, head.weight, labels, *loss.settings[:2])
    torch.stack(launch(program, *head, scratch, origin, labels, live, *loss.settings), 1, out=statistics)
    top, counted = statistics[:, 1], torch.arange(len(labels), device=labels.device) < live
    again = (((top - origin).abs() > MOST_EXPONENT) & counted).any()
    origin = torch.where(again, top, origin)
    # At a count of 0 a kernel stores nothing, or else ignores the count and stores the same again.
    launch(program, *head, scratch, origin, labels, live * again, *loss.settings)
    given = origin, labels, statistics, shares, live, *loss.settings[:2]
    launch(kernel("input_gradient_of_exponentials"), scratch, head.weight, d_x, *given)


def rows_outputs(
    operands: Sequence[Any], labels: Tensor, share: Tensor | None, extras: str,
    wanted: Sequence[bool], parameter_dtype: torch.dtype, options: Options,
) -> list[Tensor]:  # fmt: skip
    columns, dtype = columns_of(operands[3] is not None, extras.split()), operands[3 * any(wanted[3:])].dtype
    total = torch.bfloat16 if parameter_dtype == dtype == torch.bfloat16 else torch.float32
    return [
        labels.new_empty(labels.shape[0], len(columns), dtype=torch.float32),
        labels.new_empty(labels.shape, dtype=torch.int64),
        *_gradients(operands, wanted, torch.float32 if share is None else dtype, total),
    ]


def _add_product(
    launch: Launch,
    d_logits: Tensor,
    x: Tensor,
    total: Tensor,
    rest: Tensor | None,
    live: Tensor,
    first: bool,
    last: bool,
) -> None:
    """Add a chunk's part to the weight's gradient. Between chunks, `rest` keeps what a bf16 total has rounded away.

    The two are as large as one sum in fp32, but that would need a third tensor to be rounded into.

    Chunks come from the back, so those with no live row come first. They skip all classes, and the total begins with
    the first chunk that has one, or else with the last chunk.
    """
    classes = torch.full_like(live, len(total)) if last else live * len(total)
    if rest is not None and not last:
        program = kernel("split_weight_gradient" if first else "add_split_weight_gradient")
        launch(program, d_logits, x, total, rest, live, classes)
    elif first:
        launch(kernel("weight_gradient"), d_logits, x, total, live, classes)
    else:
        launch(kernel("add_weight_gradient"), d_logits, x, total, rest, live, classes)


def by_classes(
    launch: Launch, operands: Sequence[Any], labels: Tensor, statistics: Tensor, upstream: Tensor,
    wanted: Sequence[bool], parameter_dtype: torch.dtype, options: Options,
) -> list[Tensor]:  # fmt: skip
    """The gradients, from those of each row's loss and entropy, which are the columns of `upstream`.

    It computes the logits again. Each chunk finishes its part of the weight's gradient, so that needs no sum in fp32.
    """
    loss = _Loss(operands, wanted, options)
    d_x, d_weight, d_bias = _gradients(operands, wanted, torch.float32, parameter_dtype)
    if not loss.rows:
        return [d_x.to(loss.head.x.dtype), d_weight.zero_(), d_bias.zero_()]
    order, places, live = _to_front((labels != options.ignore_index) & (upstream != 0).any(1))
    labels, given = labels[order], (statistics[order], upstream[order], live, *loss.settings)
    heads = [head._replace(x=head.x.index_select(0, order)) for head in loss.heads]
    # About as many logits as a chunk of rows has, at most; and one width for a whole class of sizes.
    lines = ceil_div(loss.classes * padded(loss.chunk_rows), padded(loss.rows) * ROW_ALIGNMENT)
    step = min(lines * ROW_ALIGNMENT, MOST_CHUNK_CLASSES)
    scratch, all_classes = loss.scratch(loss.rows, min(step, loss.classes)), torch.full_like(live, step)
    d_x.zero_()
    for start in range(0, loss.classes, step):
        classes = slice(start, start + step)
        parts = [Head(x, weight[classes], None if bias is None else bias[classes]) for x, weight, bias in heads]
        x, weight, _ = parts[loss.side]
        d_logits = scratch[:, : len(weight)]
        launch(loss.gradient("_afresh", upstream), *sum(parts, ()), d_logits, labels - start, *given)
        if loss.wanted[0]:
            launch(kernel("add_input_gradient"), d_logits, weight, d_x, live)
        if loss.wanted[1]:
            launch(kernel("weight_gradient"), d_logits, x, d_weight[classes], live, all_classes)
        if loss.wanted[2]:
            d_bias[classes] = launch(kernel("bias_gradient"), d_logits, live)
    del scratch, d_logits  # before the input's gradient is held twice
    d_x = launch(kernel("restore_rows"), d_x, places, 1.0, x) if loss.wanted[0] else d_x.to(x.dtype)
    return [d_x, d_weight, d_bias]


def classes_outputs(
    operands: Sequence[Any], labels: Tensor, statistics: Tensor, upstream: Tensor,
    wanted: Sequence[bool], parameter_dtype: torch.dtype, options: Options,
) -> list[Tensor]:  # fmt: skip
    return _gradients(operands, wanted, operands[3 * any(wanted[3:])].dtype, parameter_dtype)


def _gradients(
    operands: Sequence[Any], wanted: Sequence[bool], x_dtype: torch.dtype, weight_dtype: torch.dtype
) -> list[Tensor]:
    """An op cannot return None, so a gradient that is not wanted is empty."""
    first = 3 * any(wanted[3:])
    x, weight = operands[first : first + 2]
    kinds = (x.shape, x_dtype), (weight.shape, weight_dtype), (weight.shape[:1], torch.float32)
    return [x.new_empty(shape if wanted[at] else (0,), dtype=dtype) for at, (shape, dtype) in enumerate(kinds, first)]
