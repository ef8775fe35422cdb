"""What `explain` gives."""

from dataclasses import dataclass
from typing import Any

from coda_agent.graph.backend.inductor import Pass


@dataclass(frozen=True)
class Explained:
    """A region, with all its occurrences at one set of sizes in one pass."""

    region: Any
    pass_name: Pass
    count: int
    arguments: tuple[Any, ...]  # as the region takes them, with each tensor on the meta device
    modules: tuple[str, ...]  # the names of those that its operators come from
    source: str | None  # its program, if it is fused
    reason: str | None  # or else why it is not
    estimated_us: float | None  # for one occurrence on an H200, under its best program; None if it has none
    unfused_us: float  # likewise, under Inductor and cuBLAS


@dataclass(frozen=True)
class LeftOut:
    """The operators of one kind that are in no region, for one reason, in one pass."""

    operator: str
    pass_name: Pass
    count: int
    modules: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Explanation:
    regions: tuple[Explained, ...]
    left_out: tuple[LeftOut, ...]
