"""A model of the swapped kernel's time. Its constants are fitted to an H100, and serve only to rank plans."""

from coda_agent.compiler.device.packing import BLOCK
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.swapped import geometry
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives.lanes import ceil_div

# Bytes a nanosecond: from memory, from the L2 cache, into one multiprocessor, and as a program first fills its rings.
MEMORY, CACHE, INTAKE, FILLING = 2740, 9670, 278, 770
# Nanoseconds: for a launch, for a program's start, for a copy to land from memory and from L2, for a step's barriers.
LAUNCH, START, COLD_LATENCY, WARM_LATENCY, BARRIERS = 1040, 306, 890, 360, 77
SETUP = 250  # of a multiprocessor's time, for each program
# Of one block of weights, by whether they are tabled and whether the product runs along N.
WIDENING = {(False, False): 68, (False, True): 130, (True, False): 190, (True, True): 270}
PRODUCT, LEAST_CHARGED = 1.29, 40  # of one block by one token, and the fewest tokens that a block is charged for
# How much of the shorter of a step's two halves shows: if its products stay in flight, and if they do not.
OVERLAPPED, DRAINED = 0.1, 0.58
STAGING, HANDING_OVER = 0.043, 0.123  # of one result
MEETING, MEETING_EACH = 414, 250  # for a wave's clusters, and for each of one multiprocessor's programs
IN_LARGE_CLUSTERS = 0.91  # the share of multiprocessors that clusters of 4 or 8 can fill
CACHED_BYTES = 40_000_000  # of dense weights, which may then be in the L2 cache
REGISTERS, SHARED_OVERHEAD = 65536, 1024  # of a multiprocessor; bytes for each program


def nanoseconds(work: Workload, plan: Plan, bandwidth: float = MEMORY) -> float:
    """Programs run in waves. A wave takes as long as one program, one multiprocessor's work, or its bytes."""
    block, loops, rows = work.block, work.loops, work.block.batch * work.size_class
    matrices, row_tiles = float(block.batch), float(block.batch * ceil_div(work.size_class, plan.tile_m))
    if work.experts:
        matrices = work.experts_met(rows)
        row_tiles = rows / plan.tile_m + matrices / 2 if rows >= matrices * plan.tile_m else matrices
    tokens = rows / row_tiles
    dense_bytes = sum(2 * matrices * len(loop.rights) * block.width * loop.depth for loop in loops)
    cold = block.quantized or work.experts > 0 or dense_bytes > CACHED_BYTES

    results = tokens * plan.tile_n * block.accumulator_count
    life, occupied, fetched, weights = START + results * STAGING, SETUP + results * STAGING, 0.0, 0.0
    for loop in loops:
        steps = ceil_div(loop.depth, plan.tile_k * plan.split_k)
        in_flight, column = geometry.keeps_products_in_flight(loop, plan), geometry.weight_bytes(loop, plan.tile_k)
        size = plan.tile_n * column + 2 * tokens * plan.tile_k
        blocks, lead = plan.tile_n * plan.tile_k / BLOCK**2, plan.stages - in_flight
        each = (WIDENING[weight.quantization.tabled, weight.along_n] for weight in loop.packed.values())
        loading, widening = size / INTAKE, blocks * sum(each)
        product = blocks * len(loop.rights) * PRODUCT * max(plan.tile_m, LEAST_CHARGED)
        busy = _longest(loading, widening, product)
        alone = busy + BARRIERS + (OVERLAPPED if in_flight else DRAINED) * min(loading + widening, product)
        landing = (COLD_LATENCY if cold else WARM_LATENCY) / lead
        life += steps * _longest(alone, landing) + min(lead, steps) * size / FILLING
        occupied += steps * busy
        fetched += steps * size
        weights += steps * plan.tile_n * column * matrices / row_tiles * cold

    multiprocessors = int(work.target.multiprocessors * (IN_LARGE_CLUSTERS if plan.split_k > 2 else 1))

    def wave(programs: float) -> float:
        each = -(-programs // multiprocessors)
        meeting = MEETING + each * (MEETING_EACH + results * HANDING_OVER) if plan.split_k > 1 else 0
        return _longest(life, each * occupied, programs * weights / bandwidth, programs * fetched / CACHE) + meeting

    places = multiprocessors * _resident(work, plan)
    full, rest = divmod(row_tiles * ceil_div(block.width, plan.tile_n) * plan.split_k, places)
    return LAUNCH + full * wave(places) + (wave(rest) if rest else 0)


def _resident(work: Workload, plan: Plan) -> int:
    """How many programs fit on one multiprocessor."""
    threads, results = 32 * plan.warps, plan.tile_m * plan.tile_n * work.block.accumulator_count
    widened = max(len(loop.packed) for loop in work.loops) * plan.tile_n * plan.tile_k // (32 * threads)
    addresses = min(plan.tile_m // plan.warps, 32)
    needed = results // threads + addresses + 32 + (12 * min(widened, 4) + 16 * (plan.warps > 4) if widened else 0)
    registers = min(needed, geometry.register_limit(work, plan) or needed)
    shared = max(plan.stages * geometry.stage_bytes(work, plan), 4 * results * (plan.split_k == 1))
    by_shared = (work.target.shared_bytes + SHARED_OVERHEAD) // (shared + SHARED_OVERHEAD)
    return max(1, min(by_shared, REGISTERS // (threads * 8 * ceil_div(registers, 8))))


def _longest(*times: float) -> float:
    """A little more than the longest, since things that overlap never do so perfectly."""
    return float(sum(time**4 for time in times) ** 0.25)
