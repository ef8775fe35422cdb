"""Which program runs a region, if any does."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import triton
from torch import fx

from coda_agent.compiler.emit.portable.mainloops import fp32_precision
from coda_agent.compiler.runtime import choices
from coda_agent.compiler.runtime.tuning import LEAST_FLOPS, compile_ahead
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain import cache
from coda_agent.compiler.toolchain.binaries import start_workers
from coda_agent.errors import CodaError, GuardError, one_line
from coda_agent.graph.backend import rival, weights
from coda_agent.graph.backend.op import kernel_of
from coda_agent.graph.backend.origins import listed, modules_of
from coda_agent.graph.library import REWRITER, Entry, Library
from coda_agent.graph.regions import Cut, Place, check, cut, programs
from coda_agent.graph.regions.kinds import tensors_of
from coda_agent.graph.regions.remembering import code_digest, outside_any_trace
from coda_agent.graph.regions.replaying import replay, spelling
from coda_agent.graph.regions.searching import noting_failures
from coda_agent.primitives import parse, verify

Program = tuple[str, str | None]  # its source and its guards
# A region is left alone if it takes this many times as long as its rival, whose time is a hopeful one.
MARGIN = 1.05
_ASTRAY = "it is on the CPU, in a graph that is otherwise on a GPU"
_SLOWER = "it would be slower than Inductor and cuBLAS at these sizes"


@dataclass(frozen=True)
class Decision:
    programs: tuple[Program, ...]  # to be tried in turn, at each size. The region is left to Inductor if it has none
    source: str | None = None  # the one for the traced sizes
    reason: str | None = None  # why it is left
    packed: Sequence[weights.Packing] = ()


@dataclass
class Decider:
    """With `runs_kernels` false, it checks and times nothing."""

    library: Library | None
    runs_kernels: bool = True
    warnings: list[str] = field(default_factory=list)
    timed: dict[str, str | None] = field(default_factory=dict)  # the choices that its decisions rest on
    _prepared: set[Hashable] = field(default_factory=set)
    _decided: dict[Hashable, Decision] = field(default_factory=dict)

    def cut(self, graph: fx.GraphModule) -> Cut:
        with noting_failures() as failures:
            found = cut(graph)
        for failure in dict.fromkeys(failures):
            self.warnings.append(f"some operators are left unfused, since coda-agent failed on them ({failure})")
        self._prepare(found.places)
        return found

    def _prepare(self, places: Sequence[Place]) -> None:
        """Starts compiling what each will most likely run, so that `decide` has less to wait for."""
        for place in places:
            if self.runs_kernels and _device(place).type == "cuda" and _identity(place) not in self._prepared:
                self._prepared.add(_identity(place))
                with suppress(Exception), outside_any_trace():  # `decide` reports whatever is wrong
                    source = (self.library and self.library.program(place.region)) or programs(place.region)[0]
                    arguments = weights.quantized(place.region.examples(place.sizes), weights.packings(place, [source]))
                    start_workers()
                    compile_ahead(verify(parse(source), arguments), arguments, Target.of(_device(place)))

    def decide(self, place: Place) -> Decision:
        if (key := (_identity(place), _device(place), spelling(place))) not in self._decided:
            try:
                with outside_any_trace():
                    self._decided[key] = self._decide(place)
            except Exception as error:
                self._decided[key] = self._failed(place, f"coda-agent failed on it ({one_line(error)})")
        return self._decided[key]

    def _decide(self, place: Place) -> Decision:
        if _is_astray(place):
            return Decision((), reason=_ASTRAY)
        arguments, device = place.region.examples(place.sizes), _device(place)
        dynamic = any(not isinstance(size, int) for port in place.arguments for size in port.shape)
        entry = self.library.entry(place.region) if self.library else None
        kept = self._from_library(place, entry, dynamic) if entry else []
        from_library = bool(entry and kept and _admits(entry, arguments))
        faults, written = [], list[Program]()
        for source in programs(place.region) if dynamic or not from_library else ():
            if not (fault := self._fault(place, source, place.sizes)):
                written.append((source, None))
                break
            faults.append(fault)
        if not (from_library or written):
            return self._failed(place, f"its program fails its check: {faults[0]}")
        (program,) = kept if from_library else written
        authored = bool(entry and from_library and entry.author != REWRITER)
        packed = weights.packings(place, [source for source, _ in (*kept[:from_library], *written)])
        if device.type == "cuda" and not self.wins(place, program, authored, packed):
            return Decision((), reason=_SLOWER)
        # The interpreter has no plans to tune, and would be slow at the real sizes.
        kernels = functools.partial(_run, program) if device.type == "cuda" else None
        if self.runs_kernels and (fault := replay(place, device, kernels, lambda x: weights.quantized(x, packed))):
            return self._failed(place, fault)
        return Decision((*kept, *written), program[0], packed=packed)

    def _from_library(self, place: Place, entry: Entry, dynamic: bool) -> list[Program]:
        """Guards that fail at the traced sizes may yet hold at others, if those are dynamic."""
        assert entry.source
        sizes = place.sizes if _admits(entry, place.region.examples(place.sizes)) else None
        if sizes is None and not (dynamic and _admits(entry, place.region.examples())):
            return []
        if fault := self._fault(place, entry.source, sizes or place.region.sizes):
            self._warn(place, f"does not use the library's program {entry.name}, which fails its check: {fault}")
            return []
        return [(entry.source, entry.guards)]

    def _fault(self, place: Place, source: str, sizes: Mapping[str, int]) -> str | None:
        return check(place.region, source, _device(place), sizes) if self.runs_kernels else None

    def wins(self, place: Place, program: Program, from_library: bool, packed: Sequence[weights.Packing] = ()) -> bool:
        """Timing a program also tunes it. One that an author wrote for a library is never left."""
        device, arguments = _device(place), weights.quantized(place.region.examples(place.sizes), packed)
        if not _is_worth_timing(place):
            return True

        def by_estimate() -> str:
            return _verdict(
                rival.program_us(program[0], arguments) / sum(rival.estimates(_replaced(place, packed)).values())
            )

        if not self.runs_kernels:
            return from_library or by_estimate() == "fused"
        what = _identity(place), program[0], fp32_precision(), Target.of(device), triton.__version__, code_digest()
        key = cache.digest(repr(what).encode())
        if not choices.recall(key) and choices.may_time(device):
            choices.settle(key, _verdict(_timed(place, program, packed)))
        self.timed[key] = choices.recall(key)
        return from_library or (self.timed[key] or by_estimate()) == "fused"

    def _failed(self, place: Place, reason: str) -> Decision:
        self._warn(place, f"is left unfused, to Inductor: {reason}")
        return Decision((), reason=reason)

    def _warn(self, place: Place, what: str) -> None:
        self.warnings.append(f"region {place.region.key}, of {listed(modules_of(place.nodes))}, {what}")


def _identity(place: Place) -> Hashable:
    return place.region.key, *place.sizes.values(), *weights.packings(place)


def _replaced(place: Place, packed: Sequence[weights.Packing]) -> list[fx.Node]:
    return [*(weights.sources(place)[each.at] for each in packed), *place.nodes]


def _is_worth_timing(place: Place) -> bool:
    """A smaller region costs a launch or two, fused or not."""
    return rival.flops(place.nodes) >= LEAST_FLOPS


def _verdict(ratio: float) -> str:
    return "fused" if ratio <= MARGIN else "left"


def _timed(place: Place, program: Program, packed: Sequence[weights.Packing]) -> float:
    arguments = weights.quantized(place.region.draw(place.sizes, device := _device(place)), packed)
    executable = kernel_of(*program).executable(*arguments)  # which compiles it, and times its plans
    with choices.alone(device):
        return rival.ratio(lambda: executable.run_owning(arguments, False), _replaced(place, packed), device)


def _run(program: Program, arguments: Sequence[Any]) -> Sequence[torch.Tensor]:
    return kernel_of(*program).executable(*arguments).run_owning(arguments, False)


def _is_astray(place: Place) -> bool:
    devices = (x.device for node in place.nodes[0].graph.nodes for x in tensors_of(node))
    return _device(place).type == "cpu" and any(device.type == "cuda" for device in devices)


def _admits(entry: Entry, arguments: Sequence[Any]) -> bool:
    """Whether its guards hold, with the `assert` lines of its own. Any other fault is for the check to report."""
    if not entry.admits(arguments):
        return False
    try:
        verify(parse(entry.source or ""), arguments)
    except CodaError as error:
        return not isinstance(error, GuardError)
    return True


def _device(place: Place) -> torch.device:
    return place.outputs[0].node.meta["val"].device
