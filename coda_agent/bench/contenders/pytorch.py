"""The task's reference, eager and compiled, and the bare product."""

import functools

import torch

from coda_agent.bench.contenders import Entrant, Setup

# Inductor's own graphs are off, since every contender is captured alike.
_MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def enter(name: str, setup: Setup) -> Entrant:
    if name == "cublas":
        return _bare_product(setup)
    function = setup.task.code.function
    if name in _MODES:
        function = torch.compile(function, mode=_MODES[name], dynamic=False, fullgraph=True)
    return Entrant({"": functools.partial(function, *setup.arguments)})


def _bare_product(setup: Setup) -> Entrant:
    left, weight, *others = setup.arguments
    if setup.case.kernel.endswith("swiglu"):
        weight = torch.cat([weight, others[0]])
    right = weight if setup.case.kernel.endswith("backward") else weight.T
    return Entrant({"": functools.partial(torch.mm, left, right)}, outputs=None)
