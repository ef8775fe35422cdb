"""From the IR to kernels: the two back ends, planning, tuning, launching and the cache."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coda_agent.compiler.lowering import Launch
    from coda_agent.compiler.plan import Plan
    from coda_agent.compiler.runtime.differentiable import DifferentiableOp
    from coda_agent.compiler.runtime.executable import Executable
    from coda_agent.compiler.runtime.kernel import Kernel
    from coda_agent.compiler.runtime.ops import ProgramOp
    from coda_agent.compiler.runtime.tuning import lower, precompile
    from coda_agent.compiler.target import Target
    from coda_agent.compiler.toolchain.binaries import Resources

__all__ = [
    "DifferentiableOp",
    "Executable",
    "Kernel",
    "Launch",
    "Plan",
    "ProgramOp",
    "Resources",
    "Target",
    "lower",
    "precompile",
]

_HOMES = {
    "DifferentiableOp": "runtime.differentiable",
    "Executable": "runtime.executable",
    "Kernel": "runtime.kernel",
    "Launch": "lowering",
    "Plan": "plan",
    "ProgramOp": "runtime.ops",
    "Resources": "toolchain.binaries",
    "Target": "target",
    "lower": "runtime.tuning",
    "precompile": "runtime.tuning",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the cache and the schedule solver can be had without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
