"""From the IR to kernels: the two back ends, planning, tuning, launching and the cache."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coda_agent.compiler.binaries import Resources
    from coda_agent.compiler.executable import Executable, Launch
    from coda_agent.compiler.kernel import Kernel
    from coda_agent.compiler.ops import ProgramOp
    from coda_agent.compiler.plan import Plan
    from coda_agent.compiler.target import Target
    from coda_agent.compiler.tuning import lower, precompile

__all__ = ["Executable", "Kernel", "Launch", "Plan", "ProgramOp", "Resources", "Target", "lower", "precompile"]

_MODULES = ["executable", "kernel", "executable", "plan", "ops", "binaries", "target", "tuning", "tuning"]
_HOMES = dict(zip(__all__, _MODULES, strict=True))


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the cache and the schedule solver can be had without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
