"""Writing a kernel's source, and keeping its parameters."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch

from coda_agent.compiler.memory import MAX_SIZE, Strided
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain.emitted import Descriptor, Emitted, Parameter
from coda_agent.errors import InputError

# Triton's name for each dtype in a signature, and in source. Booleans are bytes in memory.
TYPES = {
    torch.bfloat16: ("bf16", "tl.bfloat16"),
    torch.float16: ("fp16", "tl.float16"),
    torch.float32: ("fp32", "tl.float32"),
    torch.int32: ("i32", "tl.int32"),
    torch.int64: ("i64", "tl.int64"),
    torch.bool: ("i8", "tl.int8"),
    torch.uint8: ("u8", "tl.uint8"),
    torch.int8: ("i8", "tl.int8"),
    torch.int16: ("i16", "tl.int16"),
    torch.float8_e4m3fn: ("u8", "tl.uint8"),
}
DEVICE_MODULES = (
    *("arithmetic", "expanding", "hopper", "overlap", "portable"),
    *("routes", "slabs", "statistics", "swapped", "tiles"),
)
GLUON_IMPORTS = """\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import {}

from coda_agent.compiler.device import {}
"""
TRITON_IMPORTS = "import triton\nimport triton.language as tl\n\nfrom coda_agent.compiler.device import {}\n"
# An index along one axis: an expression, the terms of a sum, or None for 0.
Index = str | tuple[str | None, ...] | None


class Code:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._indent = ""

    def add(self, text: str, line: int = 0) -> None:
        self.lines.append(self._indent + text + (f"  # line {line}" if line else ""))

    def extend(self, *others: "Code") -> None:
        self.lines += [self._indent + line for other in others for line in other.lines]

    @contextmanager
    def under(self, header: str, when: bool = True) -> Iterator[None]:
        """An indented body. Unless `when` holds, the body is written bare."""
        outer = self._indent
        if when:
            self.add(header + ":")
            self._indent += "    "
        yield
        self._indent = outer

    def mentions(self, names: Sequence[str]) -> list[str]:
        words = set(re.findall(r"\w+", "\n".join(self.lines)))
        return [name for name in names if name in words]

    def as_function(self, decorator: str, name: str, parameters: Sequence[str]) -> str:
        rows = [", ".join(parameters[start : start + 6]) for start in range(0, len(parameters), 6)]
        header = f"def {name}(" + "".join(f"\n    {row}," for row in rows) + "\n):"
        return "\n".join([decorator, header, *(f"    {line}" for line in self.lines)]) + "\n"


class Parameters:
    """What a kernel is launched with. Sizes arrive here and not in the source, so one kernel serves many shapes."""

    def __init__(self) -> None:
        self.by_key: dict[Any, Parameter] = {}
        self._counts: Counter[str] = Counter()

    @property
    def names(self) -> list[str]:
        return [parameter.name for parameter in self.by_key.values()]

    def fresh(self, stem: str) -> str:
        self._counts[stem] += 1
        return f"{stem}{self._counts[stem] - 1}"

    def add(self, key: Any, stem: str, type: str, value: Any, divisibility: int = 1) -> str:
        if key not in self.by_key:
            self.by_key[key] = Parameter(stem if key == stem else self.fresh(stem), type, value, divisibility)
        return self.by_key[key].name

    def size(self, name: str, value: int, aligned: bool = False) -> str:
        """A size. If `aligned`, the kernel is specialized to its alignment, which lets masked accesses be vectors."""
        if value > MAX_SIZE:
            raise InputError(f"a dimension of {value:,} is too long: the limit is {MAX_SIZE:,}")
        return self.add(name, name, "i32", value, _alignment(value) if aligned else 1)

    def pointer(self, stem: str, tensor: Strided) -> str:
        return self.add(tensor, stem, "*" + TYPES[tensor.dtype][0], tensor, 16 if tensor.aligned else 1)

    def stride(self, name: str, value: int, aligned: bool = True) -> str:
        return self.add(name, name, "i64", value, _alignment(value) if aligned else 1)

    def address(self, stem: str, tensor: Strided, *indices: Index, aligned: bool = True) -> str:
        """The address of the elements at these indices. Strides are 64-bit, so offsets are."""
        pointer = self.pointer(stem, tensor)
        offsets = (self.offsets(pointer, tensor, axis, index, aligned) for axis, index in enumerate(indices))
        return " + ".join(chain([pointer], *offsets))

    def offsets(self, pointer: str, tensor: Strided, axis: int, index: Index, aligned: bool = True) -> Iterator[str]:
        """The terms that an index along one axis adds to an address."""
        parts, digits = [*filter(None, index if isinstance(index, tuple) else [index])], tensor.digits_of(axis)
        for at, (size, stride) in enumerate(digits):
            name, terms = f"{pointer}_stride{axis}", parts
            if len(digits) > 1:
                if not stride or not parts:
                    continue
                name, unit = f"{name}_digit{at}", math.prod(digit.size for digit in digits[at + 1 :])
                digit = f"({' + '.join(parts)})" + (f" // {self.size(f'{name}_unit', unit)}" if unit > 1 else "")
                # Only an index that is masked can take the first digit out of its range.
                terms = [digit + (f" % {self.size(f'{name}_size', size)}" if at else "")]
            adjacent = stride == 1 and (aligned or axis == len(tensor.shape) - 1)
            yield from (term if adjacent else f"{term} * {self.stride(name, stride, aligned)}" for term in terms)

    def descriptor(
        self, stem: str, tensor: Strided, box: tuple[int, int], swizzle: int | None = None, type: str = "descriptor"
    ) -> str:
        """By default the swizzle is the widest that the box fills."""
        swizzle = min(128, box[1] * tensor.dtype.itemsize) if swizzle is None else swizzle
        return self.add((tensor, box, swizzle), stem, type, Descriptor(tensor, box, swizzle))

    def emitted(self, pieces: Sequence[str], grid: int, layouts: Any = None, **options: int) -> Emitted:
        """A module of these imports and functions, to be launched with these parameters and Triton's `options`."""
        return Emitted("\n\n".join(pieces), tuple(self.by_key.values()), grid, tuple(options.items()), layouts)


def batch_of(tensor: Strided) -> str:
    """A descriptor's first coordinate. One matrix may serve every batch."""
    return "batch" if tensor.shape[0] > 1 and tensor.strides[0] else "0"


def operand_box(tensor: Strided, first: str, extent: int, k: str, step: int) -> tuple[Strided, tuple[int, int], str]:
    """One step of an operand, [batch, M or N, K], in its own major order: the tensor, the box and its coordinates."""
    if tensor.suits_tma:
        return tensor, (extent, step), f"{batch_of(tensor)}, {first}, {k}"
    return tensor.transposed(), (step, extent), f"{batch_of(tensor)}, {k}, {first}"


def triton_kernel(
    code: Code, parameters: Parameters, grid: int, target: Target, warps: int = 4, stages: int = 1
) -> Emitted:
    """A plain Triton kernel. Where it can, it starts up early."""
    options, whole = {"num_warps": warps, "num_stages": stages}, Code()
    if target.is_hopper_or_later:
        options["launch_pdl"] = True
        whole.add("overlap.wait_for_previous()")
        whole.add("overlap.admit_next()")
    whole.extend(code)
    imports = TRITON_IMPORTS.format(", ".join(whole.mentions(DEVICE_MODULES)))
    return parameters.emitted([imports, whole.as_function("@triton.jit", "kernel", parameters.names)], grid, **options)


def _alignment(value: int) -> int:
    common = math.gcd(value, 16)
    return common if common >= 8 else 1
