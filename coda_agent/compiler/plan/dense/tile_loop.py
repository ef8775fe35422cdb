"""A block's two loops as graphs: over the steps of K, and around that, over output tiles."""

from collections.abc import Iterator
from dataclasses import replace

from coda_agent.compiler.plan import Plan
from coda_agent.compiler.plan.dense.costs import TileCosts
from coda_agent.compiler.schedule.graph import Graph, Input, Node
from coda_agent.compiler.schedule.machine import Machine
from coda_agent.compiler.schedule.problem import SHARED

# Fitted to timings of every arrangement of the built-in kernels, on an H200.
EXCHANGE_CYCLES = 130  # Two barriers and a fence around a pass through shared memory.
READ_CYCLES = 1430  # From a plain load to its data, while TMA keeps the memory system busy.
DRAIN_CYCLES = 100  # From a tile's last MMA to its accumulators, and from the next tile's first to a full pipeline.
SPILL_TRAFFIC = 0.26  # A spilled byte beside a byte of an input: spills are coalesced, and hit in a cache.
CACHED_CODE_BYTES = 99 * 1024  # Unrolled epilogues beyond this slow every group, as if the instruction cache missed.
CODE_MISS_CYCLES = 0.22  # For each byte beyond it, in each tile.

# Set from sweeps of plans on an H100, over the benchmark's kernels at about twenty shapes.
SHARING_DRAG = 0.04  # The share that a product loses when two consumers must both free each slot.
LEAST_STEP_CYCLES = 250  # However small the tile, a step of K waits for its barriers and its four dependent MMAs.
CACHE_RATE = 54  # Bytes a cycle from the L2 cache to each multiprocessor, when all ask. On an H100; an H200 gives more.
# From a slot's release to its next bytes while the chip is busy, alone and under multicast. The ring must cover it.
REFILL_CYCLES, PAIRED_REFILL_CYCLES = 1700, 2200
HANDOVER_CYCLES = 5000  # From the shares of a split product to their sum.

INSTRUCTION_BYTES, GROUP_THREADS = 16, 128
EXCHANGE_INSTRUCTIONS = 45
UNROLLED_CODE_BYTES = 72 * 1024  # The estimate leaves out masks and addresses, so an epilogue is rolled up early.


def code_bytes(costs: TileCosts, plan: Plan) -> float:
    """Of the epilogue, of which each consumer has its own copy."""
    each = (costs.alu + costs.sfu) / GROUP_THREADS / plan.team + costs.exchanges * EXCHANGE_INSTRUCTIONS
    return each * plan.consumer_count * INSTRUCTION_BYTES / (2 if plan.rolled else 1)


def step_graph(step_bytes: int, step_flops: int, ring_bytes: int, machine: Machine) -> Graph:
    load = Node("load", {"load": step_bytes}, step_bytes)
    multiply = Node("multiply", {"tensor": step_flops}, inputs=(Input("load"),))
    return Graph("steps", (load, multiply), {SHARED: machine.memories[SHARED].size - ring_bytes})


class TileLoop:
    """One tile's operations and the delays between them, in cycles, given the solved loop over K.

    The emitted kernel fixes each consumer's order of work, so the edges state that order. Consumers that share a tile
    are tied together by the ring, and stand here as one group.
    """

    def __init__(self, costs: TileCosts, plan: Plan, solved_step: float, slots: int, machine: Machine) -> None:
        self.costs, self.rate = costs, {name: unit.rate for name, unit in machine.units.items()}
        covered = (PAIRED_REFILL_CYCLES if plan.multicast else REFILL_CYCLES) / max(slots - 1, 1)
        step = max(solved_step, LEAST_STEP_CYCLES, costs.step_demand / CACHE_RATE, covered)
        self.product = round(costs.steps * step)  # From a tile's first MMA to its last.
        self.first_step = machine.units["load"].latency + round(costs.step_bytes / self.rate["load"])
        self.ring_frees = max(0, round(self.product - slots * solved_step))
        # Stores leave beside the epilogue, which stands still whenever its staging buffers are all in flight.
        storing = costs.store_bytes / self.rate["store"]
        last_store = storing / max(costs.exchanges, 1)
        self.held_by_stores = round(storing - last_store)
        room = machine.registers.per_group - machine.registers.reserved
        self.accumulators = min(costs.accumulator_registers, room)
        self.working = min(costs.working_registers, room - self.accumulators)
        spilled = costs.accumulator_registers + costs.working_registers - self.accumulators - self.working
        self.phases = _epilogue_phases(costs, plan, spilled, self.rate)

        if plan.consumers == "pingpong":
            nodes = [*self._nodes("0", "consumer 0", "1", 1), *self._nodes("1", "consumer 1", "0", 0)]
        else:
            nodes = list(self._nodes("", "both consumers" if plan.team > 1 else "consumer", "", 1))
        self.graph = Graph("tiles", tuple(nodes))
        self.tiles = plan.consumer_count // plan.team  # In one iteration.
        self.epilogue = _waits_by_unit(self.phases, self.rate)
        self.epilogue["store"] = max(0.0, self.held_by_stores - sum(self.epilogue.values()))
        # From a tile's first load to its last store.
        self.latency = self.first_step + self.product + sum(self.epilogue.values()) + last_store
        self.latency += HANDOVER_CYCLES * (plan.split_k > 1)
        # What a tile costs outside the schedule: to the power limit, to code misses and to sharing.
        work = [(unit, amount / self.tiles) for node in nodes for unit, amount in node.work.items()]
        work.append(("staging", costs.steps * costs.step_reads))
        self.drag = sum(machine.units[unit].drag * amount / self.rate[unit] for unit, amount in work)
        self.code_misses = CODE_MISS_CYCLES * max(0, code_bytes(costs, plan) - CACHED_CODE_BYTES)
        self.drag += self.code_misses
        self.drag += SHARING_DRAG * self.product * (plan.team > 1)

    def _nodes(self, own: str, pin: str, before: str, back: int) -> Iterator[Node]:
        """Names end in `own`. Those of the tile before end in `before`, and lie `back` iterations back."""
        order, values = [], [Input(f"fetch{own}")]
        if self.costs.steps:
            yield from self._mainloop(own, pin, Input(f"product{before}", "after", back))
            order.append(Input(f"product{own}", "after", delay=self.product))
            values.append(Input(f"product{own}"))
        for name, work in self.phases.items():
            inputs = (*order, *values) if name == "arithmetic" else tuple(order)
            yield Node(f"{name}{own}", work, self.working if name == "fetch" else 0, inputs, pin)
            order = [Input(f"{name}{own}", "after")]
        if self.costs.store_bytes:
            beside = Input(f"fetch{own}", "after", delay=0)
            yield Node(f"store{own}", {"store": self.costs.store_bytes}, 0, (beside,), pin)

    def _mainloop(self, own: str, pin: str, previous: Input) -> Iterator[Node]:
        costs = self.costs
        may_load = [replace(previous, delay=self.ring_frees)]
        may_multiply = [
            Input(f"operands{own}", "after", delay=self.first_step),
            replace(previous, delay=self.product),
            Input(f"{list(self.phases)[-1]}{own}", "after", 1),
        ]
        if costs.store_bytes:
            may_multiply.append(Input(f"store{own}", "after", 1, self.held_by_stores))
        if costs.ring_bytes:
            may_load.append(Input(f"inputs{own}", "after", 1, round(costs.ring_bytes / self.rate["load"])))
            may_multiply.append(Input(f"inputs{own}", "after", 1))
        loaded, flops = costs.steps * costs.step_bytes + costs.buffered_bytes, costs.steps * costs.step_flops
        yield Node(f"operands{own}", {"load": loaded}, 0, tuple(may_load))
        yield Node(f"product{own}", {"tensor": flops}, self.accumulators, tuple(may_multiply), pin)
        if costs.ring_bytes:
            slot_is_free = Input(f"product{own}", "after", delay=self.ring_frees)
            yield Node(f"inputs{own}", {"load": costs.ring_bytes}, 0, (slot_is_free,))


def _epilogue_phases(costs: TileCosts, plan: Plan, spilled: int, rate: dict[str, float]) -> dict[str, dict[str, float]]:
    """The work of each phase by unit, summed over the chunks."""
    arithmetic = max(costs.alu / rate["alu"], costs.sfu / rate["sfu"])
    chunk_cycles = (arithmetic + costs.exchanges * EXCHANGE_CYCLES) / costs.chunks
    # A prefetch asks for a chunk's inputs one chunk early, and for the first one's before the product.
    waiting = (costs.chunks - 1) * max(0.0, READ_CYCLES - chunk_cycles) if plan.prefetch else costs.chunks * READ_CYCLES
    # Each chunk frees its accumulators' registers, so only the first ones spill.
    spill_bytes = SPILL_TRAFFIC * spilled * min(costs.chunks, 2) * plan.team
    stalls = DRAIN_CYCLES + waiting * bool(costs.read_bytes)
    if costs.buffered_bytes:
        stalls += (costs.chunks - plan.input_slots) * max(0.0, READ_CYCLES / plan.input_slots - chunk_cycles)
    staged = costs.store_bytes + costs.ring_bytes + costs.buffered_bytes
    phases: dict[str, dict[str, float]] = {
        "fetch": {"stall": stalls, "read": costs.read_bytes + spill_bytes},
        "arithmetic": {"alu": max(costs.alu, 1), "sfu": costs.sfu},
        "exchange": {"stall": costs.exchanges * EXCHANGE_CYCLES, "staging": staged},
    }
    phases = {name: {unit: amount for unit, amount in work.items() if amount} for name, work in phases.items()}
    return {name: work for name, work in phases.items() if work}


def _waits_by_unit(phases: dict[str, dict[str, float]], rate: dict[str, float]) -> dict[str, float]:
    """An epilogue's cycles, by the unit that it then waits for. A phase lasts as long as its busiest unit."""
    cycles: dict[str, float] = {}
    for work in phases.values():
        longest, unit = max((amount / rate[unit], unit) for unit, amount in work.items())
        cycles[unit] = cycles.get(unit, 0.0) + longest
    return cycles
