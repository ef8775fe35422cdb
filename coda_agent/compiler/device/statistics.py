"""Reductions. A statistic is carried as a tuple of fields, and has four steps, named after it.

`fields` makes them from elements, leaving out those outside `mask`; `fold` reduces them along an axis, and may be given
fields that it has folded before; `merge` combines two tuples; `result` gives the statistic. The order of every step is
fixed, so results repeat bit for bit.

`fields` takes each operand, then the elements' positions if its traits ask for them, and then the mask. A statistic's
options are the last arguments of `fields` and of `result`.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import triton
import triton.language as tl

from coda_agent.compiler.device.arithmetic import INF, exp, maximum, minimum

if TYPE_CHECKING:
    from coda_agent.primitives.ir import Statistic

LEAST_INT32, LEAST_INT64 = tl.constexpr(-(2**31)), tl.constexpr(-(2**63))
NOWHERE = tl.constexpr(2**31 - 1)  # the position of no element, which loses every tie


@dataclass(frozen=True)
class Traits:
    """What the compiler must know of a statistic besides its steps. It decorates the statistic's `fields`."""

    identity: tuple[float, ...]  # the fields of no elements: a float for an fp32 field, an int for an integer one
    alu: float = 1  # instructions for each element, for the planner
    sfu: float = 0  # those on the special-function unit
    positions: bool = False  # whether `fields` takes them
    serves: tuple[str, ...] = ()  # statistics of its first operand whose fields are the first of its own

    def __call__(self, fields: Any) -> Any:
        TRAITS[fields.__name__.removesuffix("_fields")] = self
        return fields

    @property
    def words(self) -> int:
        """The fields' size in 32-bit words, of which an int64 takes two."""
        return sum(2 if isinstance(field, int) and not -(2**31) <= field < 2**31 else 1 for field in self.identity)


TRAITS: dict[str, Traits] = {}


def traits_of(statistic: "Statistic") -> Traits:
    """A statistic of integers holds the best so far as an int64. One that gives a list has fields for each entry."""
    traits, entries = TRAITS[statistic.name], math.prod(statistic.shape)
    if statistic.takes == "int":
        traits = replace(traits, identity=(LEAST_INT64.value, *traits.identity[1:]), alu=2 * traits.alu)
    return replace(traits, identity=traits.identity * entries, alu=traits.alu * entries)


@triton.jit
def masked(x, mask, identity):
    if mask is not None:
        x = tl.where(mask, x, identity)
    return x


@Traits(identity=(0.0,))
@triton.jit
def sum_fields(x, mask):
    return (masked(x, mask, 0.0),)


@triton.jit
def sum_fold(fields, axis: tl.constexpr):
    return (tl.sum(fields[0], axis),)


@triton.jit
def sum_merge(a, b):
    return (a[0] + b[0],)


@triton.jit
def sum_result(fields):
    return fields[0]


@Traits(identity=(0.0,), alu=0)
@triton.jit
def count_fields(x, mask):
    return (masked(tl.broadcast(tl.cast(1.0, tl.float32), x)[0], mask, 0.0),)


count_fold, count_merge, count_result = sum_fold, sum_merge, sum_result


@Traits(identity=(-math.inf,))
@triton.jit
def max_fields(x, mask):
    return (masked(x, mask, -INF),)


@triton.jit
def max_fold(fields, axis: tl.constexpr):
    # tl.max would drop a NaN, which PyTorch keeps.
    return (tl.reduce(fields[0], axis, maximum),)


@triton.jit
def max_merge(a, b):
    return (maximum(a[0], b[0]),)


@Traits(identity=(math.inf,))
@triton.jit
def min_fields(x, mask):
    return (masked(x, mask, INF),)


@triton.jit
def min_fold(fields, axis: tl.constexpr):
    return (-max_fold((-fields[0],), axis)[0],)


@triton.jit
def min_merge(a, b):
    return (minimum(a[0], b[0]),)


max_result = min_result = sum_result


@triton.jit
def finite(peak):
    return tl.where(tl.abs(peak) == INF, 0.0, peak)


@Traits(identity=(-math.inf, 0.0), alu=4, sfu=1, serves=("max", "logsumexp", "sumexp"))
@triton.jit
def logsumexp_fields(x, mask):
    """The largest element, and the sum of exp(element - largest). Any further field is a sum with those weights."""
    return masked(x, mask, -INF), tl.cast(1.0, tl.float32)


@triton.jit
def logsumexp_fold(fields, axis: tl.constexpr):
    folded = max_fold(fields, axis)
    weights = exp(fields[0] - tl.expand_dims(finite(folded[0]), axis))
    for index in tl.static_range(1, len(fields)):
        folded += (tl.sum(fields[index] * weights, axis),)
    return folded


@triton.jit
def logsumexp_merge(a, b):
    merged = max_merge(a, b)
    first, second = exp(a[0] - finite(merged[0])), exp(b[0] - finite(merged[0]))
    for index in tl.static_range(1, len(a)):
        merged += (a[index] * first + b[index] * second,)
    return merged


@triton.jit
def logsumexp_result(fields):
    return finite(fields[0]) + tl.log(fields[1])


@triton.jit
def sumexp_result(fields):
    return fields[1] + fields[0] * 0.0  # NaN if the largest is infinite, as in PyTorch


sumexp_fields, sumexp_fold, sumexp_merge = logsumexp_fields, logsumexp_fold, logsumexp_merge
TRAITS["sumexp"] = TRAITS["logsumexp"]


@Traits(identity=(-math.inf, 0.0, 0.0), alu=7, sfu=1, serves=TRAITS["logsumexp"].serves)
@triton.jit
def expectation_fields(logits, x, mask):
    logits, count = logsumexp_fields(logits, mask)
    return logits, count, tl.where(logits == -INF, 0.0, x)


@triton.jit
def expectation_result(fields):
    return fields[2] / fields[1]


expectation_fold, expectation_merge = logsumexp_fold, logsumexp_merge


@Traits(identity=(-math.inf, 0.0, 0.0), alu=7, sfu=1, serves=TRAITS["logsumexp"].serves)
@triton.jit
def entropy_fields(x, mask):
    """As for a logsumexp; and with the same weights, the sum of the elements' distances below the largest."""
    x, count = logsumexp_fields(x, mask)
    return x, count, tl.cast(0.0, tl.float32)


@triton.jit
def below(fields, peak):
    """The two sums, measured from a higher peak. From a distance of 200 the weight is 0, which infinity would spoil."""
    gap = fields[0] - finite(peak)
    return fields[1] * exp(gap), (fields[2] - fields[1] * tl.maximum(gap, -200.0)) * exp(gap)


@triton.jit
def entropy_fold(fields, axis: tl.constexpr):
    peak = max_fold(fields, axis)[0]
    weights, distances = below(fields, tl.expand_dims(peak, axis))
    return peak, tl.sum(weights, axis), tl.sum(distances, axis)


@triton.jit
def entropy_merge(a, b):
    peak = maximum(a[0], b[0])
    first, second = below(a, peak), below(b, peak)
    return peak, first[0] + second[0], first[1] + second[1]


@triton.jit
def entropy_result(fields):
    return tl.log(fields[1]) + fields[2] / fields[1]


@Traits(identity=(0.0, 0.0, 0.0), alu=4)
@triton.jit
def var_fields(x, mask):
    """The count, the mean, and the sum of squared deviations from the mean."""
    return count_fields(x, mask)[0], masked(x, mask, 0.0), tl.cast(0.0, tl.float32)


@triton.jit
def quotient(total, count):
    """Triton's `/` may be two ulps off, which would give equal numbers a variance. `div_rn` calls a subroutine."""
    rough = total * (1 / count)
    return rough + (total - rough * count) * (1 / count)


@triton.jit
def var_fold(fields, axis: tl.constexpr):
    count = tl.sum(fields[0], axis)
    mean = quotient(tl.sum(fields[0] * fields[1], axis), tl.maximum(count, 1.0))
    deviation = fields[1] - tl.expand_dims(mean, axis)
    return count, mean, tl.sum(fields[2] + fields[0] * deviation * deviation, axis)


@triton.jit
def var_merge(a, b):
    count, gap = a[0] + b[0], b[1] - a[1]
    share = quotient(b[0], tl.maximum(count, 1.0))
    return count, a[1] + gap * share, a[2] + b[2] + a[0] * share * gap * gap


@triton.jit
def var_result(fields):
    return fields[2] / fields[0]


@triton.jit
def least(x):
    """What no element of its dtype is less than."""
    if x.dtype.is_floating():
        return tl.cast(-INF, tl.float32)
    else:
        return tl.cast(LEAST_INT64 if x.dtype == tl.int64 else LEAST_INT32, x.dtype)


@triton.jit
def claim(fields, best):
    """The position of each element that is the best. Where there is a NaN, `best` is one too."""
    return tl.where((fields[0] == best) | ~(fields[0] == fields[0]), fields[1], NOWHERE)


@Traits(identity=(-math.inf, NOWHERE.value), alu=8, positions=True, serves=("max",))
@triton.jit
def argmax_fields(x, positions, mask):
    """The largest element, and the first position that has it."""
    if not x.dtype.is_floating():
        x = x.to(tl.int64)
    # A masked element keeps its position. It ties only where all are the least, and then position 0 wins.
    return masked(x, mask, least(x)), tl.broadcast(positions.to(tl.int32), x)[0]


@triton.jit
def argmax_fold(fields, axis: tl.constexpr):
    best = max_fold(fields, axis)[0]
    return best, tl.min(claim(fields, tl.expand_dims(best, axis)), axis)


@triton.jit
def argmax_merge(a, b):
    best = maximum(a[0], b[0])
    return best, tl.minimum(claim(a, best), claim(b, best))


@triton.jit
def argmax_result(fields):
    return fields[1]


@replace(TRAITS["argmax"], serves=())
@triton.jit
def argmin_fields(x, positions, mask):
    # The least int64 has no negation, but it has a complement.
    return argmax_fields(x * -1.0 if x.dtype.is_floating() else ~x, positions, mask)


argmin_fold, argmin_merge, argmin_result = argmax_fold, argmax_merge, argmax_result


@Traits(identity=(LEAST_INT32.value, NOWHERE.value), alu=9, positions=True, serves=("topk", "argtopk"))
@triton.jit
def topk_fields(x, positions, mask, K: tl.constexpr, LARGEST: tl.constexpr):
    """A key and a position for each of the best K elements, in order. Keys are integers that sort as elements do."""
    if x.dtype.is_floating():
        bits = x.to(tl.int32, bitcast=True)
        key = tl.where(x == x, tl.where(bits < 0, LEAST_INT32 - bits, bits), 0x7FFFFFFF)
    else:
        key = x.to(tl.int64)
    positions = tl.broadcast(positions.to(tl.int32), x)[0]
    fields = masked(key if LARGEST else ~key, mask, least(key)), masked(positions, mask, NOWHERE)
    for _ in tl.static_range(K - 1):
        fields += (least(key), tl.cast(NOWHERE, tl.int32))
    return fields


@triton.jit
def popped(fields, taken):
    """Lists that are one entry shorter: without their first where it was `taken`, and else without their last."""
    rest = ()
    for index in tl.static_range(len(fields) - 2):
        rest += (tl.where(taken, fields[index + 2], fields[index]),)
    return rest


@triton.jit
def topk_fold(fields, axis: tl.constexpr):
    K: tl.constexpr = len(fields) // 2
    found = argmax_fold(fields, axis)
    for rank in tl.static_range(K - 1):
        fields = popped(fields, fields[1] == tl.expand_dims(found[2 * rank + 1], axis))
        found += argmax_fold(fields, axis)
    return found


@triton.jit
def topk_merge(a, b):
    K: tl.constexpr = len(a) // 2
    found = argmax_merge(a, b)
    for rank in tl.static_range(K - 1):
        taken = a[1] == found[2 * rank + 1]
        a, b = popped(a, taken), popped(b, ~taken)
        found += argmax_merge(a, b)
    return found


@triton.jit
def listed(fields, FIRST: tl.constexpr, K: tl.constexpr):
    """Every other field, as one vector in which each result has a run of lanes: K of them, up to a power of two."""
    LANES: tl.constexpr = 1 << (K - 1).bit_length()
    entries = fields[FIRST][:, None]
    for rank in tl.static_range(1, K):
        entries = tl.where(tl.arange(0, LANES)[None, :] == rank, fields[FIRST + 2 * rank][:, None], entries)
    return tl.reshape(entries, (entries.numel,))


@triton.jit
def topk_result(fields, K: tl.constexpr, LARGEST: tl.constexpr):
    key = listed(fields, 0, K) if LARGEST else ~listed(fields, 0, K)
    if key.dtype == tl.int32:
        key = tl.where(key < 0, LEAST_INT32 - key, key).to(tl.float32, bitcast=True)
    return key


@triton.jit
def argtopk_result(fields, K: tl.constexpr, LARGEST: tl.constexpr):
    return listed(fields, 1, K)


argtopk_fields, argtopk_fold, argtopk_merge, TRAITS["argtopk"] = topk_fields, topk_fold, topk_merge, TRAITS["topk"]


@triton.jit
def regroup(fields, SIZES: tl.constexpr, ORDER: tl.constexpr, SHAPE: tl.constexpr):
    """Cut a tile's indices into digits of these sizes, and put those in another order. No element changes threads."""
    regrouped = ()
    for index in tl.static_range(len(fields)):
        if len(fields[index].shape) == 0:
            regrouped += (fields[index],)
        else:
            regrouped += (tl.reshape(tl.permute(tl.reshape(fields[index], SIZES), ORDER), SHAPE),)
    return regrouped


@triton.jit
def store_fields(pointers, fields, field_stride, mask):
    """Memory holds 32-bit words, which pass for fp32. An int64 is two of them."""
    for index in tl.static_range(len(fields)):
        word = fields[index]
        if word.dtype == tl.int64:
            tl.store(pointers, (word >> 32).to(tl.int32).to(tl.float32, bitcast=True), mask)
            pointers, word = pointers + field_stride, word.to(tl.int32)
        tl.store(pointers, word.to(tl.float32, bitcast=True), mask)
        pointers += field_stride


@triton.jit
def blank_fields(RESULTS: tl.constexpr, IDENTITY: tl.constexpr):
    fields = ()
    for index in tl.static_range(len(IDENTITY)):
        fields += (tl.broadcast_to(tl.core.to_tensor(IDENTITY[index]), (RESULTS,)),)
    return fields


@triton.jit
def load_fields(pointers, field_stride, mask, IDENTITY: tl.constexpr):
    """Outside `mask` they are the identity, whose numbers also give their dtypes."""
    fields = ()
    for index in tl.static_range(len(IDENTITY)):
        blank = tl.core.to_tensor(IDENTITY[index])
        if blank.dtype == tl.int64:
            high = tl.load(pointers, mask).to(tl.int32, bitcast=True).to(tl.int64)
            pointers += field_stride
            field = tl.where(mask, high << 32 | tl.load(pointers, mask).to(tl.uint32, bitcast=True), blank)
        else:
            field = tl.load(pointers, mask, blank.to(tl.float32, bitcast=True)).to(blank.dtype, bitcast=True)
        fields += (field,)
        pointers += field_stride
    return fields
