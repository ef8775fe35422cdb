"""The GPU that estimates are for. `coda-agent bench estimate` fits these constants, and prints them."""

from dataclasses import dataclass

NAME = "H200"
CACHED_CODE_BYTES = 128 << 10
CACHED_SPILL_BYTES = 96  # of each of 256 threads: what a full ring leaves to the L1 cache
CACHED_BYTES = 32e6  # what one launch can leave in the L2 cache for the next, of its 50 MB


@dataclass(frozen=True)
class Chip:
    """Times are in microseconds. A rate is that of the whole chip, in one microsecond."""

    clock: float = 1760  # cycles
    sustained_flops: float = 786e6  # of 16-bit products, at the power limit
    alu_energy: float = 26.5  # of one ALU instruction, in the FLOP that take as much
    byte_energy: float = 62.6  # of one byte to or from memory, likewise
    bandwidth: float = 3.77e6  # bytes to or from memory
    cache_bandwidth: float = 4.97e6  # bytes of what one launch leaves in the L2 cache for the next
    launch: float = 1.33  # of any kernel whose start overlaps the end of the one before
    slow_launch: float = 2.78  # of one of PyTorch's copies, or of a sort by expert
    copy_bandwidth: float = 1.22e6  # bytes of PyTorch's strided copy
    sort_bandwidth: float = 66e3  # bytes of a route's tables
    least_issue: float = 1.13  # a warp scheduler's cycles for each instruction that we count, given warps enough
    dependence: float = 1.85  # more cycles if it has one warp, which must wait for its own results
    missed_issue: float = 3.45  # more cycles for an instruction that is not in the instruction cache
    code_growth: float = 1.36  # a kernel's code, over the instructions that we count
    spill_cycles: float = 5.86  # of a tile, for each byte that a thread spills beyond the L1 cache
    # Instructions for each element in the portable kernel, for each reduction that crosses threads.
    row_fold: float = 4.03
    column_fold: float = 9.15
    epilogue_bandwidth: float = 4.27e6  # bytes of an epilogue's loads and stores, where no product runs meanwhile
    swapped_pace: float = 1.01  # the swapped kernel's time, over that of its planner's model
    pointer_latency: float = 2130  # cycles for which a step of K waits for operands that come through pointers
    meeting: float = 516  # cycles in which a team shares its rows' statistics
    code_bandwidth: float = 20.6e3  # bytes of a kernel's code, on its first way into the instruction cache

    def issue(self, warps: float) -> float:
        return self.least_issue + self.dependence / warps

    def spilling(self, spill_bytes: float) -> float:
        return self.spill_cycles * max(0, spill_bytes - CACHED_SPILL_BYTES)


def missing(code_bytes: float) -> float:
    """The share of instructions that miss the cache. A loop that does not fit evicts what it will need next."""
    return max(0.0, 1 - (CACHED_CODE_BYTES / max(code_bytes, 1)) ** 4)


H200 = Chip()
