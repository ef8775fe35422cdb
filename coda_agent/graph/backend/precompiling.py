"""Compiles all the regions' kernels at once, in Inductor's worker processes.

Most of that work is Python, so threads would take turns. The workers only fill the disk cache. If one fails, nothing is
lost: whoever needs the kernel compiles it, and reports the error.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from torch._inductor.async_compile import AsyncCompile, get_compile_threads

from coda_agent.compiler.runtime.tuning import precompile_apart
from coda_agent.compiler.target import Target
from coda_agent.compiler.toolchain import cache, hooks

SHARES = 4  # a block has about this many plans to time
PATIENCE = 300  # seconds


def begin(source: str, arguments: Sequence[Any], target: Target, every_plan: bool) -> list[Future[None]]:
    """The arguments' tensors are on the meta device."""
    if get_compile_threads() <= 1:
        return []
    shares = [slice(first, None, SHARES) for first in range(SHARES)] if every_plan else [slice(1)]
    pool, chosen = AsyncCompile.process_pool(), (str(cache.cache_dir()), hooks.CHOSEN_FOLDER, hooks.CHOSEN_PTXAS)
    return [pool.submit(precompile_apart, source, arguments, target, share, chosen) for share in shares]
