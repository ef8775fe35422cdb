"""A model of each kernel's time. It counts a launch's work once, and can then price that on any `Chip`."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from coda_agent.compiler.emit.portable.mainloops import fp32_precision
from coda_agent.compiler.estimate.chip import Chip, missing
from coda_agent.compiler.estimate.times import Time, in_turn, overlapped, scaled, total
from coda_agent.compiler.estimate.work import Work
from coda_agent.compiler.lowering import Launch
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.dense.candidates import tiles_each
from coda_agent.compiler.plan.dense.costs import TileCosts
from coda_agent.compiler.plan.dense.tile_loop import TileLoop
from coda_agent.compiler.plan.portable import takes_descriptors
from coda_agent.compiler.plan.swapped.costs import LAUNCH, nanoseconds
from coda_agent.compiler.schedule.machine import h100
from coda_agent.compiler.toolchain.binaries import Resources
from coda_agent.primitives import ir
from coda_agent.primitives.groups import GROUP
from coda_agent.primitives.lanes import ceil_div

Model = Callable[[Chip], Time]

RATES = {name: unit.rate for name, unit in h100().units.items()}  # of one multiprocessor, in a cycle
ALONE_FROM = 128 * 128  # results: a portable tile with so many has a multiprocessor to itself
MOST_TOGETHER = 6  # smaller ones that share one


def unsolved_loop(costs: TileCosts, plan: Plan) -> TileLoop:
    """The dense planner's loop over tiles. A step of K takes as long as its busier unit, as the solver would find."""
    step = max(costs.step_flops / RATES["tensor"], costs.step_bytes / RATES["load"])
    return TileLoop(costs, plan, step, plan.stages, h100())


def dense(work: Work) -> Model:
    """Each multiprocessor repeats the planner's tile, unless the power limit or the memory holds it back."""
    load, plan, costs, count = work.load, work.plan, work.costs, work.load.target.multiprocessors
    loop, rounds = unsolved_loop(replace(costs, working_registers=0), plan), tiles_each(load, plan, load.block.height)
    in_team = load.whole_rows and load.column_tiles(plan) > 1
    waits = sum(cycles for unit, cycles in loop.epilogue.items() if unit not in ("alu", "sfu"))
    ends = loop.latency - loop.product - sum(loop.epilogue.values())

    def time(chip: Chip) -> Time:
        missed = chip.missed_issue * missing(work.code_bytes(chip))
        product: Time = {work.mainloop: loop.product}
        others: Time = {"waits": waits + chip.meeting * in_team, "spills": chip.spilling(work.spill_bytes)}
        pace = first = in_turn(product, _issued(costs.alu, costs.sfu, chip.issue(plan.team) + missed), others)
        if plan.consumers == "pingpong":  # the two take turns at the tensor cores, and share the ALU
            both = _issued(costs.alu, costs.sfu, chip.issue(2) + missed)
            pace = overlapped(product, max(scaled(first, 0.5), both, key=total))
        running = _partly_idle(in_turn(first, scaled(pace, rounds - 1)), work.programs / (rounds * count), chip)
        energy: Time = {"product": work.flops, "alu": work.programs / plan.split_k * costs.alu * chip.alu_energy}
        energy["bytes"] = work.bytes * chip.byte_energy
        running = max(running, scaled(energy, 1 / chip.sustained_flops), key=total)
        return in_turn({"launch": chip.launch + ends / chip.clock}, overlapped(running, work.memory(chip)))

    return time


def swapped(work: Work) -> Model:
    """The planner's model for the true number of rows, less its launch and its memory; and then the epilogue."""
    block, plan, element, exact = work.load.block, work.plan, work.element, copy.copy(work.load)
    exact.size_class = block.height
    planned = (nanoseconds(exact, plan, bandwidth=math.inf) - LAUNCH) / 1000
    elements, moved = plan.tile_m * plan.tile_n / plan.split_k, element.bytes * block.rows * block.width
    busy = work.programs / (work.rounds * work.load.target.multiprocessors)

    def time(chip: Chip) -> Time:
        issue = chip.issue(plan.warps / 2 * min(work.rounds, 2))  # with no accumulators to hold, a warp counts double
        tile = _issued(element.alu * elements, element.sfu * elements, issue)
        tile["spills"] = chip.spilling(work.spill_bytes)
        cycles = in_turn({work.mainloop: planned * chip.swapped_pace * chip.clock}, scaled(tile, work.rounds))
        running = in_turn(_partly_idle(cycles, busy, chip), {"waits": moved / chip.epilogue_bandwidth})
        return in_turn({"launch": chip.launch}, overlapped(running, work.memory(chip)))

    return time


def portable(work: Work) -> Model:
    """A product, a `tiles` block or a `combine`. Each multiprocessor takes its share of the tiles."""
    block, plan, costs, element = work.load.block, work.plan, work.costs, work.element
    elements, busy = plan.tile_m * plan.tile_n, work.programs / (work.rounds * work.load.target.multiprocessors)
    down = sum(reduction.axis == "column" for reduction in block.reductions)
    along = len(block.reductions) - down + sum(node.op is GROUP for node in ir.walk(block.results))
    together = min(work.rounds, max(1, ALONE_FROM // elements), MOST_TOGETHER)
    step, waits = costs.step_flops / RATES["tensor"], 0
    if any(term.left.dtype == torch.float32 for term in block.terms) and fp32_precision() == "ieee":
        # The ALU multiplies, and its reads of right operands that run along K meet in one bank of shared memory.
        along_k = sum(right.strides[2] == 1 for right in work.load.loops[0].rights.values())
        step = costs.step_flops / 4 / RATES["alu"] + plan.warps * plan.tile_k / 4 * plan.tile_n * along_k**2
    elif not takes_descriptors(work.load):
        step, waits = step + costs.step_bytes / RATES["load"], costs.steps * ceil_div(work.rounds, together)

    def time(chip: Chip) -> Time:
        folds = along * chip.row_fold + down * chip.column_fold
        issue = chip.issue(together * max(plan.warps / 4, 1))
        tile = _issued((element.alu + folds) * elements, element.sfu * elements, issue)
        if folds:  # an epilogue beside a product would not pay these, so they are not put down to arithmetic
            tile["waits"] = tile["alu"] * folds / (element.alu + element.sfu + folds)
            tile["alu"] -= tile["waits"]
        tile |= {"product": costs.steps * step, "spills": chip.spilling(work.spill_bytes)}
        cycles = in_turn(scaled(tile, work.rounds), {"product": waits * chip.pointer_latency})
        return in_turn({"launch": chip.launch}, overlapped(_partly_idle(cycles, busy, chip), work.memory(chip)))

    return time


def auxiliary(launch: Launch, used: Resources | None) -> Model:
    """A launch between blocks."""

    def time(chip: Chip) -> Time:
        start, rate = chip.launch, chip.bandwidth
        if launch.kind == "route":
            start, rate = chip.slow_launch, chip.sort_bandwidth
        elif launch.backend == "torch":
            start, rate = chip.slow_launch, chip.copy_bandwidth
        spills = chip.spilling(used.spill_bytes) / chip.clock if used else 0
        return {"launch": start, "bytes": launch.bytes / rate, "spills": spills}

    return time


def _issued(alu: float, sfu: float, cycles_each: float) -> Time:
    """In cycles of one multiprocessor. A special function takes its turn to be issued, too."""
    return overlapped({"alu": cycles_each * (alu + sfu) / RATES["alu"]}, {"sfu": sfu / RATES["sfu"]})


def _partly_idle(cycles: Time, busy: float, chip: Chip) -> Time:
    """The busiest multiprocessor's cycles as microseconds, of which the others work for a share."""
    return scaled(in_turn(scaled(cycles, busy), {"idle": (1 - busy) * total(cycles)}), 1 / chip.clock)


MODELS = {"dense": dense, "swapped": swapped, "portable": portable}
