"""The task's built-in program, as `coda_agent.load` would run it."""

import functools

from coda_agent.bench.contenders import Entrant, Setup
from coda_agent.compiler import Kernel, precompile
from coda_agent.primitives import parse, verify
from coda_agent.tasks import builtin_solution, meta_arguments


def enter(name: str, setup: Setup) -> Entrant:
    source, backend = builtin_solution(setup.task.name), "portable" if name == "portable" else None
    with setup.turn.lent():
        placeholders = meta_arguments(setup.task, setup.case.sizes)
        precompile(verify(parse(source), placeholders), placeholders, setup.target, backend)
    kernel = Kernel(source, backend)
    plans = kernel.executable(*setup.arguments).plans.values()
    setting = "; ".join(f"{plan.backend}, {plan}" for plan in plans)
    return Entrant({setting: functools.partial(kernel, *setup.arguments)})
