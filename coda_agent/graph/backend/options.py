"""The `options` and the `mode` of `torch.compile`."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config

from coda_agent.compiler.runtime import choices
from coda_agent.errors import InputError
from coda_agent.graph.library import Library

OURS = ("library", "precision")


@dataclass(frozen=True)
class Options:
    library: Library | None
    settings: Mapping[str, Any]  # Inductor's

    @staticmethod
    def read(options: Mapping[str, Any] | None, mode: str | None = None) -> "Options":
        theirs = {name.replace("-", "_"): value for name, value in (options or {}).items()}
        folder, precision = (theirs.pop(name, None) for name in OURS)
        if precision is not None:
            raise InputError(f"precision={precision!r} is not supported: leave it out, and the model keeps its dtypes")
        if not isinstance(folder, str | os.PathLike | None):
            raise InputError(f"`library` must be the path of a folder, not {folder!r}")
        if theirs.get("custom_partitioner_fn"):
            raise InputError("the coda back end has its own partitioner, so it takes no `custom_partitioner_fn`")
        known = [*OURS, *config.get_config_copy()] if theirs else []
        for name in theirs.keys() - set(known):
            guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
            raise InputError(f"unknown option {name!r}: there are 'library', 'precision', and Inductor's own.{guess}")
        try:
            settings = torch._TorchCompileInductorWrapper(mode, theirs, None).config
        except RuntimeError as error:
            raise InputError(str(error)) from None
        if choices.are_frozen():  # Inductor, too, would choose between ways to add by timing them
            settings = {"deterministic": True, **settings}
        return Options(None if folder is None else Library.open(os.fspath(folder)), settings)
