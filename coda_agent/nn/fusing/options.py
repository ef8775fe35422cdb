"""What `fuse` was asked for, as a fused module keeps it."""

import functools
from typing import NamedTuple

from torch import nn

OPTIONS = "_coda_options"


class Options(NamedTuple):
    loss: bool
    library: str | None
    kind: int = 0  # modules share graphs only if this is equal: it stands for their library, configuration and sizes


def options_of(module: nn.Module) -> Options:
    return Options(*getattr(module, OPTIONS))


def set_options(module: nn.Module, options: Options) -> None:
    vars(module)[OPTIONS] = tuple(options)  # a plain tuple, so that a pickled model loads without this package


@functools.cache
def backend_options(library: str | None) -> dict[str, str]:
    """One object for all graphs, by which the back end knows them for one model's."""
    return {} if library is None else {"library": library}
