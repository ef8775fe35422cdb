"""Where each tensor of a program lives. At run time there is a list of slots: the arguments, then our allocations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from coda_agent.errors import InputError
from coda_agent.primitives.ir import Argument, Buffer, Quantization, Reduction, Shape, View, parts_of
from coda_agent.primitives.mainloops import RoutedProduct
from coda_agent.primitives.strides import Digit, Digits, locate

TMA_ALIGNMENT = 16
LINE_BYTES = 128
NARROWEST_BOX_BYTES = 32  # the narrowest swizzle
WARP_ROWS = 8  # that one load of a warp covers, in an accumulator's layout
MAX_SIZE = 2**31 - 2**12  # indices are int32, and a last tile overhangs


@dataclass(frozen=True)
class Strided:
    """A tensor, as a kernel addresses it."""

    slot: int
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int  # in bytes, from the slot's first element
    aligned: bool  # its first element is on a 16-byte boundary
    part: int | None = None  # which of its parts, where the slot is a quantized weight
    # Where some dimension has no single stride, the digits of each. `strides` then has only their common divisors.
    digits: tuple[Digits, ...] = ()

    def digits_of(self, axis: int) -> Digits:
        return (self.digits and self.digits[axis]) or (Digit(self.shape[axis], self.strides[axis]),)

    @property
    def bytes(self) -> int:
        """What reading it once must move: broadcast dimensions count once."""
        digits = (digit for axis in range(len(self.shape)) for digit in self.digits_of(axis))
        return self.dtype.itemsize * math.prod(size if stride else min(size, 1) for size, stride in digits)

    @property
    def alike_rows(self) -> int:
        """The length of a matrix's runs of adjacent rows that are one row in memory. If all are, 2^31."""
        *others, (size, stride) = self.digits_of(0)
        return 1 if stride else size if others else 2**31

    @property
    def reads_like_a_vector(self) -> bool:
        """Whether the rows that a warp loads together are mostly one row in memory."""
        return self.alike_rows >= WARP_ROWS

    def transposed(self) -> "Strided":
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def in_batches(self, batch: int) -> "Strided":
        (rows, columns), (row_stride, column_stride) = self.shape, self.strides
        shape, strides = (batch, rows // batch, columns), (rows // batch * row_stride, row_stride, column_stride)
        return replace(self, shape=shape, strides=strides)

    @property
    def suits_tma(self) -> bool:
        """TMA wants contiguous rows, with the start and every other stride on 16-byte boundaries."""
        outer = [stride * self.dtype.itemsize for stride in self.strides[:-1]]
        spaced = all(s % TMA_ALIGNMENT == 0 and s < 2**40 for s, n in zip(outer, self.shape, strict=False) if n > 1)
        distinct = self.shape[-2] == 1 or self.strides[-2] >= self.shape[-1]
        contiguous = self.strides[-1] == 1 or self.shape[-1] == 1
        return self.aligned and contiguous and spaced and distinct and 0 not in self.shape and not self.digits

    def moves_in_boxes(self, columns: int) -> bool:
        """Whether TMA can move an epilogue's chunks of it, which are so many columns wide."""
        whole_rows = self.shape[-1] * self.dtype.itemsize % TMA_ALIGNMENT == 0
        wide_enough = columns * self.dtype.itemsize >= NARROWEST_BOX_BYTES
        return self.suits_tma and self.dtype.is_floating_point and whole_rows and wide_enough

    @property
    def is_aligned_operand(self) -> bool:
        """An operand may be in either major order."""
        return self.suits_tma or self.transposed().suits_tma


@dataclass(frozen=True)
class Packed:
    """A quantized weight's parts, and where in it an operand starts."""

    quantization: Quantization
    dtype: torch.dtype
    shape: Shape  # [E, N, K] of the whole weight
    first_expert: int
    first_row: int
    along_n: bool  # the product sums over the weight's rows, as for an input's gradient
    parts: tuple[Strided, ...]

    @property
    def codes(self) -> Strided:
        return self.parts[0]

    @property
    def scales(self) -> Strided:
        return self.parts[1]

    @property
    def zeros(self) -> Strided | None:
        return self.parts[2] if self.quantization.format == "int4" else None


@dataclass(frozen=True)
class Route:
    """A block's rows in tiles of one expert each, in order of expert and then of row.

    The first `count` tiles have rows; the others have size 0 and expert 0. An empty place holds the number of rows.
    """

    ids: Strided
    expert_count: int
    height: int
    count: Strided  # [1]
    experts: Strided  # [capacity]
    sizes: Strided  # [capacity]
    rows: Strided  # [capacity, height]

    @property
    def capacity(self) -> int:
        return self.rows.shape[0]


@dataclass(frozen=True)
class Copy:
    """A view that a kernel cannot address, such as an operand's reshaped transpose, and the slot that it goes to."""

    view: View
    source: int
    destination: int


def only_reshapes(view: View) -> bool:
    return all(step == "reshape" for step, _ in view.steps)


class Memory:
    def __init__(self, arguments: Sequence[Argument]) -> None:
        self.arguments = arguments
        self.allocations: list[tuple[Shape, torch.dtype]] = []
        self.slots: dict[Buffer, int] = {}
        self.partials: dict[Reduction, Strided] = {}  # where each has been left so far: [fields, parts, results]
        self.runs: dict[Strided, int] = {}  # the columns of each part, where some groups have fewer parts than others
        self.copies: list[Copy] = []  # that the views found so far need, for the caller to launch and clear
        self.unsorted: list[Route] = []  # likewise
        self.unaligned: list[tuple[Strided, Strided]] = []  # likewise: an operand, and where it is to be copied
        self.unspread: list[tuple[Packed, Strided]] = []  # likewise: a tabled weight, and where its scales are to go
        self._aligned: dict[Strided, Strided] = {}
        self._routes: dict[tuple[View, int, int], Route] = {}  # by ids, number of experts and height
        self._found: dict[View, Strided] = {}

    def allocate(self, shape: Shape, dtype: torch.dtype) -> Strided:
        self.allocations.append((shape, dtype))
        slot = len(self.arguments) + len(self.allocations) - 1
        return Strided(slot, dtype, shape, torch.empty(shape, device="meta").stride(), 0, True)

    def slot(self, buffer: Buffer) -> int:
        if buffer not in self.slots:
            given = buffer.argument
            self.slots[buffer] = self.allocate(buffer.shape, buffer.dtype).slot if given is None else given
        return self.slots[buffer]

    def find(self, view: View) -> Strided:
        """A vector or a matrix may come with digits, which `Parameters.address` follows. An operand never does."""
        if view not in self._found:
            self._found[view] = self._without_copying(view) or self._by_digits(view) or self._copy(view)
        return self._found[view]

    def find_writable(self, view: View) -> Strided:
        strided = self._without_copying(view)
        if strided is None:
            raise InputError(
                f"cannot store into this view of a {list(view.buffer.shape)} tensor: pass a contiguous one"
            )
        return strided

    def aligned(self, operand: Strided) -> Strided:
        """A [batch, rows, columns] operand, or else a copy of it in the same major order whose rows start on lines."""
        if operand.is_aligned_operand:
            return operand
        if operand.strides[1] == 1 != operand.strides[2]:
            return self.aligned(operand.transposed()).transposed()
        if operand not in self._aligned:
            (batch, rows, columns), shared = operand.shape, operand.strides[0] == 0
            pitch = columns + -columns % (LINE_BYTES // operand.dtype.itemsize)
            copy = self.allocate((1 if shared else batch, rows, pitch), operand.dtype)
            self.unaligned.append((operand, replace(copy, shape=(copy.shape[0], rows, columns))))
            self._aligned[operand] = replace(
                copy, shape=operand.shape, strides=(0 if shared else rows * pitch, pitch, 1)
            )
        return self._aligned[operand]

    def whole(self, buffer: Buffer) -> Packed:
        assert buffer.quantization and buffer.argument is not None
        parts = tuple(
            Strided(buffer.argument, x.dtype, tuple(x.shape), x.stride(), 0, x.data_ptr() % TMA_ALIGNMENT == 0, index)
            for index, x in enumerate(parts_of(self.arguments[buffer.argument]))
        )
        return Packed(buffer.quantization, buffer.dtype, (1, *buffer.shape)[-3:], 0, 0, False, parts)

    def packed(self, view: View, shared: bool = True) -> Packed | None:
        """A right operand, if it is a run of a weight's rows, transposed, or else a whole matrix as it stands.

        Only if it is `shared` may one matrix serve a whole batch.
        """
        weight, found = self.whole(view.buffer), self._without_copying(view)
        _, rows, depth = weight.shape
        if 0 in view.shape:
            return weight
        if found is None:
            return None
        first, within = divmod(found.offset // view.dtype.itemsize, depth)
        weight = replace(weight, first_expert=first // rows, first_row=first % rows)
        sizes, strides = view.shape, found.strides

        def lies(*wanted: int) -> bool:
            matrices = 0 if shared and not strides[0] else rows * depth
            return all(n == 1 or a == b for n, a, b in zip(sizes, strides, (matrices, *wanted), strict=True))

        if not within and sizes[1] == depth and weight.first_row + sizes[2] <= rows and lies(1, depth):
            return weight
        whole = not (within or weight.first_row) and sizes[1:] == (rows, depth)
        return replace(weight, along_n=True) if whole and lies(depth, 1) else None

    def extent(self, view: View) -> range:
        """The elements of its buffer, from the first that it shows to the last."""
        if (found := self._without_copying(view)) is None:
            return range(math.prod(view.buffer.shape))
        first, steps = found.offset // view.dtype.itemsize, zip(found.shape, found.strides, strict=True)
        return range(0) if 0 in view.shape else range(first, first + 1 + sum((n - 1) * stride for n, stride in steps))

    def spread_scales(self, weight: Packed, block: int) -> Strided:
        """A tabled weight's scales as fp32 [K / block, N], with zeros after N to a whole block."""
        _, rows, depth = weight.shape
        self.unspread.append((weight, self.allocate((depth // block, rows + -rows % block), torch.float32)))
        return self.unspread[-1][1]

    def route(self, product: RoutedProduct, height: int) -> Route:
        key, (rows,) = (product.ids, product.expert_count, height), product.ids.shape
        if key not in self._routes:
            # At worst every expert's last tile has one row.
            capacity = (rows + min(product.expert_count, rows) * (height - 1)) // height
            if capacity * height > MAX_SIZE:
                raise InputError(f"{rows:,} rows are too many to sort by expert: the limit is near {MAX_SIZE:,}")
            tables = [
                self.allocate(shape, torch.int32) for shape in ((1,), (capacity,), (capacity,), (capacity, height))
            ]
            ids = self._without_copying(product.ids) or self._copy(product.ids)
            self._routes[key] = Route(ids, product.expert_count, height, *tables)
            self.unsorted.append(self._routes[key])
        return self._routes[key]

    def forget_copies_of(self, overwritten: Sequence[Buffer]) -> None:
        self._routes = {key: route for key, route in self._routes.items() if key[0].buffer not in overwritten}
        slots = {self.slot(buffer) for buffer in overwritten}
        self._aligned = {operand: copy for operand, copy in self._aligned.items() if operand.slot not in slots}
        self._found = {view: found for view, found in self._found.items() if view.buffer not in overwritten}

    def _without_copying(self, view: View) -> Strided | None:
        blank = self._blank(view.buffer)
        for step, arguments in view.steps:
            try:
                blank = getattr(torch.ops.aten, "view" if step == "reshape" else step)(blank, *arguments)
            except (RuntimeError, ValueError):
                return None
        return self._in_place(view, int(blank.storage_offset()), blank.stride())

    def _by_digits(self, view: View) -> Strided | None:
        found = len(view.shape) <= 2 and 0 not in view.shape and locate(view, self._blank(view.buffer).stride())
        if not found:
            return None
        offset, digits = found
        # Columns with several digits are loaded one at a time. That beats a copy only if the copy would be larger.
        if len(digits) == 2 and len(digits[1]) > 1 and all(stride for each in digits for _, stride in each):
            return None
        strides = tuple(math.gcd(*(digit.stride for digit in each)) for each in digits)
        return replace(self._in_place(view, offset, strides), digits=digits)

    def _copy(self, view: View) -> Strided:
        padding = -view.shape[-1] % (TMA_ALIGNMENT // view.dtype.itemsize)  # so that TMA can read it
        copy = self.allocate((*view.shape[:-1], view.shape[-1] + padding), view.dtype)
        self.copies.append(Copy(view, self.slot(view.buffer), copy.slot))
        return replace(copy, shape=view.shape)

    def _given(self, buffer: Buffer) -> torch.Tensor | None:
        """The caller's tensor, if it is a plain one."""
        argument = None if buffer.argument is None or buffer.quantization else self.arguments[buffer.argument]
        return argument if isinstance(argument, torch.Tensor) else None

    def _blank(self, buffer: Buffer) -> torch.Tensor:
        if (given := self._given(buffer)) is None:
            return torch.empty(buffer.shape, device="meta")
        return torch.empty_strided(given.shape, given.stride(), device="meta")

    def _in_place(self, view: View, first: int, strides: Shape) -> Strided:
        given, offset = self._given(view.buffer), first * view.dtype.itemsize
        aligned = (offset + (0 if given is None else given.data_ptr())) % TMA_ALIGNMENT == 0
        return Strided(self.slot(view.buffer), view.dtype, view.shape, strides, offset, aligned)
