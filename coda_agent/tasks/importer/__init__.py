"""Tasks from PyTorch modules: a user's own, a KernelBench problem's, or a region of one."""

from coda_agent.tasks.importer.kernelbench import from_kernelbench
from coda_agent.tasks.importer.module import Imported, from_module
from coda_agent.tasks.importer.region import from_region

__all__ = ["Imported", "from_kernelbench", "from_module", "from_region"]
