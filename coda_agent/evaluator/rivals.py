"""What a program is timed against: the reference and the task's baseline, each eager and under torch.compile."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from coda_agent.compiler.runtime.lock import DeviceLock
from coda_agent.tasks import Sizes, Task
from coda_agent.tasks.inputs import Argument

Function = Callable[..., Any]

_NAMES = {"reference": ("eager", "torch.compile"), "baseline": ("baseline", "compiled baseline")}
RIVAL_NAMES = {name for pair in _NAMES.values() for name in pair}

# Past its limit Dynamo runs a function eagerly, which would flatter every program timed after that.
_RECOMPILES = 1 << 20


class Rivals:
    def __init__(self, task: Task, lock: DeviceLock, uncapturable: Collection[str]) -> None:
        self._task, self._lock, self.uncapturable = task, lock, uncapturable
        self._built: dict[str, tuple[dict[str, Function], list[str]]] = {}

    def at(self, sizes: Sizes, arguments: Sequence[Argument]) -> tuple[dict[str, Function], list[str]]:
        """The rivals by name, compiled for these sizes once, and a note for each that could not be."""
        if str(sizes) not in self._built:
            self._built[str(sizes)] = self._build(arguments)
        return self._built[str(sizes)]

    def _build(self, arguments: Sequence[Argument]) -> tuple[dict[str, Function], list[str]]:
        rivals, notes = {}, []
        for role, function in self._task.rivals(arguments).items():
            eager, compiled = _NAMES[role]
            rivals[eager] = function
            try:
                rivals[compiled] = compile_rival(function, arguments, self._lock)
            except torch._dynamo.exc.TorchDynamoException as error:
                cause = str(error).strip().partition("\n")[0]
                notes.append(f"torch.compile failed on the {role}, so only its eager form was timed: {cause}")
        return rivals, notes


def compile_rival(function: Function, arguments: Sequence[Argument], lock: DeviceLock) -> Function:
    def inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Function:
        """The default back end. It compiles without the lock, and has it for the first run, in which it tunes."""
        kernels = torch._inductor.compile(graph, examples)

        def run(*tensors: Any) -> Any:
            with lock.exclusive():
                return kernels(*tensors)

        return run

    compiled = torch.compile(function, backend=inductor, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=_RECOMPILES, accumulated_recompile_limit=_RECOMPILES):
        compiled(*arguments)
    return compiled
