"""The launches that write a quantized weight as a plain one, or only a tabled one's scales."""

import math
from dataclasses import replace

from coda_agent.compiler.device import packing
from coda_agent.compiler.device.packing import BLOCK
from coda_agent.compiler.emit.source import TYPES, Code, Parameters, triton_kernel
from coda_agent.compiler.memory import Packed, Strided
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.primitives.lanes import ceil_div

WORDS = 512  # of eight codes, for each program
SPREAD_GROUPS = 32  # of 64 rows, for each program


def emit(weight: Packed, wanted: range, out: Strided, target: Target) -> Emitted:
    """It writes at least the `wanted` elements of `out`, which is contiguous."""
    return (_by_words if weight.quantization.tabled else _by_blocks)(weight, wanted, out, target)


def _by_words(weight: Packed, wanted: range, out: Strided, target: Target) -> Emitted:
    parameters, code, held, count = Parameters(), Code(), weight.quantization, math.prod(weight.shape)
    first, last = wanted.start // (8 * WORDS), ceil_div(wanted.stop, 8 * WORDS)
    counts = parameters.stride("count", count), parameters.stride("byte_count", ceil_div(count, 2))
    code.add(
        f"words = (tl.program_id(0) + {parameters.size('first', first)}).to(tl.int64) * {WORDS} + tl.arange(0, {WORDS})"
    )
    code.add(f"scales = {_scales_at(weight, parameters, f'words // {held.group // 8}', 'words * 8 < count')}")
    pointers = f"{parameters.pointer('out', out)}, {parameters.pointer('codes', weight.codes)}"
    code.add(f"expanding.write_words({pointers}, words, scales, {', '.join(counts)}, {packing.LEVELS[held.format]})")
    return _rounding_each_step(triton_kernel(code, parameters, last - first, target))


def _by_blocks(weight: Packed, wanted: range, out: Strided, target: Target) -> Emitted:
    parameters, code, held, (_, height, depth) = Parameters(), Code(), weight.quantization, weight.shape
    down, across, order = ceil_div(height, BLOCK), ceil_div(depth, BLOCK), packing.code_order(held.bits)
    ends = [divmod(element // depth, height) for element in ((wanted[0], wanted[-1]) if wanted else ())]
    first, last = [expert * down + row // BLOCK for expert, row in ends] or (0, -1)
    for name, size in {"first": first, "down": down, "across": across, "height": height, "group": held.group}.items():
        parameters.size(name, size)
    parameters.size("depth", depth, aligned=True)
    code.add("strip, block = first + tl.program_id(0) // across, tl.program_id(0) % across")
    code.add(f"rows, ks = tl.arange(0, {BLOCK})[:, None], tl.arange(0, {BLOCK})[None, :]")
    places = f"{packing.position(order, packing.ROW, 'rows')} + {packing.position(order, packing.K, 'ks')}"
    start = f"{parameters.pointer('codes', weight.codes)} + (strip.to(tl.int64) * across + block)"
    start += f" * {weight.codes.shape[-1]}"
    code.add(f"codes = portable.gather_codes({start}, {places}, rows < {BLOCK}, {held.bits})")
    code.add(f"ks += block * {BLOCK}")
    groups = f"strip.to(tl.int64) * {parameters.size('groups', weight.scales.shape[-2])}"
    groups += f" + {'ks' if held.group % BLOCK else f'block * {BLOCK}'} // group"
    code.add(f"factors = ({groups}) * {BLOCK} + {packing.position(packing.scale_order(), packing.ROW, 'rows')}")
    scales, zeros = (
        part and f"tl.load({parameters.pointer(stem, part)} + factors)"
        for stem, part in (("scales", weight.scales), ("zeros", weight.zeros))
    )
    code.add(f"tile = portable.dequantize(codes, {scales}, {zeros}, None, {held.format!r}, {TYPES[weight.dtype][1]})")
    code.add(f"rows += strip % down * {BLOCK}")
    address = f"{parameters.pointer('out', out)} + ((strip // down).to(tl.int64) * height + rows) * depth + ks"
    code.add(f"tl.store({address}, tile, (rows < height) & (ks < depth))")
    return triton_kernel(code, parameters, (last + 1 - first) * across, target)


def spread(weight: Packed, out: Strided, target: Target) -> Emitted:
    """`out` is as `Memory.spread_scales` has it."""
    parameters, code, (across, pitch) = Parameters(), Code(), out.shape
    for name, size in {"height": weight.shape[1], "pitch": pitch, "across": across}.items():
        parameters.size(name, size, aligned=True)
    code.add(f"rows = tl.program_id(0) % (pitch // {BLOCK}) * {BLOCK} + tl.arange(0, {BLOCK})[:, None]")
    code.add(
        f"blocks = tl.program_id(0) // (pitch // {BLOCK}) * {SPREAD_GROUPS} + tl.arange(0, {SPREAD_GROUPS})[None, :]"
    )
    groups = f"(rows * across + blocks) // {weight.quantization.group // BLOCK}"
    code.add(f"scales = {_scales_at(weight, parameters, groups, '(rows < height) & (blocks < across)')}")
    code.add(f"tl.store({parameters.pointer('out', out)} + blocks * pitch + rows, scales, blocks < across)")
    return _rounding_each_step(
        triton_kernel(code, parameters, pitch // BLOCK * ceil_div(across, SPREAD_GROUPS), target)
    )


def _scales_at(weight: Packed, parameters: Parameters, groups: str, inside: str) -> str:
    factors = ", ".join(parameters.pointer("factors", part) for part in weight.parts[1:])
    return f"expanding.scales_at({groups}, {inside}, {factors})"


def _rounding_each_step(kernel: Emitted) -> Emitted:
    """bitsandbytes rounds a nested scale's product before it adds the offset."""
    return replace(kernel, options=(*kernel.options, ("enable_fp_fusion", False)))
