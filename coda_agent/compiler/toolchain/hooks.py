"""What we change in Triton's compiler, through its own hooks: where it keeps machine code, and a pass over its PTX."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from triton import knobs
from triton.runtime.cache import FileCacheManager

from coda_agent.compiler.toolchain import cache, ptx

# Read once, because Inductor sets them when it first compiles, and that would move our entries in mid-process.
CHOSEN_FOLDER, CHOSEN_PTXAS = os.environ.get("TRITON_CACHE_DIR"), os.environ.get("TRITON_PTXAS_PATH")


@contextmanager
def installed() -> Iterator[None]:
    """Hooks belong to the whole process. Ours change no result of a kernel that another thread compiles meanwhile."""
    with knobs.cache.scope(), knobs.runtime.scope(), knobs.nvidia.scope():
        knobs.nvidia.ptxas = CHOSEN_PTXAS  # None is Triton's own
        knobs.cache.manager_class, knobs.runtime.add_stages_inspection_hook = _CheckedCache, _rewrite_ptx
        yield


def _rewrite_ptx(backend: Any = None, stages: Any = (), *_: Any) -> tuple[str, str]:
    """From 3.7, Triton also calls it with no arguments, for additions to its keys. Ours are in the source's hash."""
    if "ptx" in stages:
        make = stages["ptx"]
        stages["ptx"] = lambda *arguments: ptx.rewrite(make(*arguments))
    return "", ""


class _CheckedCache(FileCacheManager):
    """A kernel's files, with a digest of each. Triton would hand a damaged cubin to the GPU."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        if override or dump:  # Triton's aids to debugging have their own folders
            super().__init__(key, override, dump)
            return
        self._folder = Path(CHOSEN_FOLDER or cache.cache_dir() / "triton", key)
        self._folder.mkdir(parents=True, exist_ok=True)
        self.key, self.cache_dir, self.lock_path = key, str(self._folder), str(self._folder / "lock")

    def get_group(self, filename: str) -> dict[str, str] | None:
        digests = json.loads(cache.load(self._folder / f"{filename}.digests") or "{}")
        intact = all(cache.digest(cache.read(self._folder / name)) == digest for name, digest in digests.items())
        return {name: str(self._folder / name) for name in digests} if digests and intact else None

    def put_group(self, filename: str, group: dict[str, str]) -> None:
        digests = {name: cache.digest(cache.read(Path(path))) for name, path in group.items()}
        cache.store(self._folder / f"{filename}.digests", json.dumps(digests))
