"""What the swapped kernel can take, and the shared memory that a plan needs."""

import math
from dataclasses import replace

from coda_agent.compiler.device.packing import BLOCK
from coda_agent.compiler.memory import MAX_SIZE, TMA_ALIGNMENT, Packed, Strided
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.workload import Loop, Workload

MAX_COLUMNS = 512  # of all a tile's accumulators together
BRIEF_DEPTH = 256


def swapped_obstacle(work: Workload) -> str:
    """Why the swapped kernel cannot take this block, or "" if it can."""
    if reason := work.hopper_obstacle(MAX_COLUMNS):
        return reason
    if not all(weight and _can_widen(weight) for weight in work.weights.values()):
        return "the swapped kernel cannot widen this view of a quantized weight"
    for loop in work.loops:
        dense = [right for index, right in loop.rights.items() if index not in loop.packed]
        if not has_whole_vectors(loop.left):
            return "its left operand's rows are not contiguous, 16-byte aligned and a multiple of 16 bytes long"
        if not all(has_whole_vectors(right) or has_whole_vectors(right.transposed()) for right in dense):
            return "an operand has no contiguous dimension, or its rows are not 16-byte aligned"
        if any(packed.first_row % BLOCK for packed in loop.packed.values()):
            return f"a slice of a quantized weight does not start at a multiple of {BLOCK} rows"
    return ""


def _can_widen(weight: Packed) -> bool:
    group = weight.quantization.group
    if weight.quantization.tabled:  # a scale then serves a block's whole row
        return not (weight.shape[2] % BLOCK or group % BLOCK) and math.prod(weight.shape) // BLOCK < MAX_SIZE
    return not weight.along_n or group & (group - 1) == 0 or weight.scales.shape[-2] == 1


def has_whole_vectors(tensor: Strided) -> bool:
    """cp.async moves aligned runs of 16 bytes, and masks each run whole."""
    spacings = [stride for stride, size in zip(tensor.strides[:-1], tensor.shape, strict=False) if size > 1]
    whole = all(count * tensor.dtype.itemsize % TMA_ALIGNMENT == 0 for count in (*spacings, tensor.shape[-1]))
    return tensor.aligned and tensor.strides[-1] == 1 and whole


def spans(packed: Packed, step: int) -> int:
    """How many scales each row of the weight takes for so many of its entries."""
    return 1 if packed.scales.shape[-2] == 1 else step // math.gcd(packed.quantization.group, step)


def weight_bytes(loop: Loop, step: int) -> int:
    """Of one step, for one column of each accumulator."""
    total = 2 * step * (len(loop.rights) - len(loop.packed))
    for packed in loop.packed.values():
        factors, total = packed.scales.dtype.itemsize + bool(packed.zeros), total + step * packed.quantization.bits // 8
        if packed.quantization.tabled:
            total += 4 * step // BLOCK
        else:
            total += factors * (spans(packed, BLOCK) * step // BLOCK if packed.along_n else spans(packed, step))
    return total


def stage_bytes(work: Workload, plan: Plan) -> int:
    """Each loop's rings take the place of the last one's."""
    most = max(weight_bytes(loop, plan.tile_k) for loop in work.loops if not is_brief(work, loop))
    return 2 * plan.tile_m * plan.tile_k + plan.tile_n * most


def is_brief(work: Workload, loop: Loop) -> bool:
    """Whether it is a short product beside a quantized one, as an adapter's is, whose wider slots would cost stages."""
    return work.block.quantized and not (work.experts or loop.packed) and loop.depth <= BRIEF_DEPTH


def plan_for(work: Workload, plan: Plan, loop: Loop) -> Plan:
    return replace(plan, tile_k=BLOCK, stages=2, fed=False) if is_brief(work, loop) else plan


def register_limit(work: Workload, plan: Plan) -> int | None:
    """An expert's short product is bound by latency, and fits in 128 registers, which lets in one more program."""
    short = len(work.block.terms) == 1 and work.loops[0].depth <= 8 * plan.tile_k
    fits = (plan.tile_m, plan.tile_k) == (64, BLOCK) and plan.tile_n == 32 * plan.warps
    return 128 if work.experts and short and fits else None


def operand_count(loop: Loop, plan: Plan) -> int:
    """How many left operands of wgmma one step has. Quantized weights are widened 64 of K at a time."""
    widened = len(loop.packed) * (plan.tile_k // BLOCK - 1)
    return (len(loop.rights) + widened) * plan.tile_n // (16 * plan.warps)


def keeps_products_in_flight(loop: Loop, plan: Plan) -> bool:
    """Whether a step's products run on while the next step starts. That costs a slot of the ring.

    wgmma reads a register operand until it ends, so a step with only one would overwrite it.
    """
    if loop.packed:
        widened = len(loop.packed) * plan.tile_k // BLOCK * plan.tile_n // (16 * plan.warps)
        return plan.stages > 3 and plan.warps > 4 and widened > 1
    return plan.stages > 4
