"""What the subcommands share: compiling in many processes, versions, and tables of figures."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from coda_agent import __version__
from coda_agent.bench.table import markdown
from coda_agent.compiler.toolchain.cache import cache_dir

Row = dict[str, str | float | None]  # by heading; the first cell names the row
Tables = dict[str, list[Row]]  # by title


def versions(*packages: str) -> dict[str, str]:
    """Ours, PyTorch's, Triton's, and those of the `packages` that are installed."""
    found = {"coda-agent": __version__}
    for package in ("torch", "triton", *packages):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def cores() -> int:
    return len(os.sched_getaffinity(0))


def share_compilers(threads: int = 1) -> None:
    """Left alone, Inductor starts a pool in each of our processes, and moves Triton's cache in those that use it."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(threads)
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir() / "triton"))


def fill_caches(jobs: Sequence[Callable[[], None]]) -> None:
    """Runs the jobs in other processes, so that this one finds their kernels on disk."""
    share_compilers()
    with ProcessPoolExecutor(min(len(jobs), cores()), multiprocessing.get_context("spawn")) as pool:
        for future in [pool.submit(job) for job in jobs]:
            future.result()


def render(tables: Tables) -> str:
    parts = []
    for title, rows in tables.items():
        cells = [[_cell(value) for value in row.values()] for row in rows]
        parts += [f"## {title}", markdown(list(rows[0]), cells, range(1, len(rows[0])))]
    return "\n\n".join(parts)


def _cell(value: str | float | None) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if isinstance(value, int) or value >= 99.95 else f"{value:#.3g}"
