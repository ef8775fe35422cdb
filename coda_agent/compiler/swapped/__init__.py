"""The Hopper kernel whose weights are wgmma's left operand: for quantized weights, experts, and few tokens."""

from coda_agent.compiler.swapped.emitter import emit
from coda_agent.compiler.swapped.geometry import obstacle
from coda_agent.compiler.swapped.planner import plans

__all__ = ["emit", "obstacle", "plans"]
