"""Keeps AOTAutograd's cache usable, and never stale.

A hit in that cache skips all that we do at compile time. So we keep a record of each graph, with a random token that is
part of the cache's key. A graph whose record is missing or out of date gets a new token, and so is compiled again.
"""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from uuid import uuid4

import torch
from torch import Tensor, fx

from coda_agent.compiler.runtime import choices
from coda_agent.compiler.toolchain import cache
from coda_agent.graph.library import Library
from coda_agent.graph.regions.remembering import code_digest


@dataclass(frozen=True)
class Record:
    token: str = field(default_factory=lambda: uuid4().hex)
    met: list[list[str]] = field(default_factory=list)  # each region's pass and key
    timed: dict[str, str | None] = field(default_factory=dict)  # the choices that went into the graph

    @staticmethod
    def at(path: Path) -> "Record":
        record = Record(**json.loads(cache.load(path) or "{}"))
        return record if all(choices.recall(key) == choice for key, choice in record.timed.items()) else Record()

    def store(self, path: Path) -> None:
        cache.store(path, json.dumps(asdict(self)))


def record_path(graph_module: fx.GraphModule, library: Library | None) -> Path:
    code = [module.code for module in graph_module.modules() if isinstance(module, fx.GraphModule)]
    values = [node.meta.get("example_value") for node in graph_module.graph.find_nodes(op="placeholder")]
    inputs = [(x.dtype, x.shape, x.device, x.requires_grad) for x in values if isinstance(x, Tensor)]
    modes = (
        torch.is_grad_enabled(),
        [torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")],
    )
    ours = code_digest(), library and library.digest, choices.tuning_is_on()
    return cache.entry("graphs", (code, inputs, modes, ours, torch.__version__), ".json")
