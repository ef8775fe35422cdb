"""The model that is optimized, and the ways in which it is called."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from coda_agent.errors import InputError
from coda_agent.graph.backend.explanation import Explanation, explain
from coda_agent.tasks.importer.kernelbench import Problem, blamed_on, read_problem

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@dataclass(frozen=True)
class Mode:
    """One kind of step. Unless it `evaluates`, the model stays in the mode that it was made in.

    A `variant` has mostly the regions of another mode. It is captured for the few that differ, and is not reported.
    """

    name: str
    gradients: bool
    evaluates: bool = False
    variant: bool = False

    @contextmanager
    def entered(self, model: torch.nn.Module, autocast: torch.dtype | None) -> Iterator[None]:
        before = {module: module.training for module in model.modules()}
        try:
            if self.evaluates:
                model.eval()
            with torch.set_grad_enabled(self.gradients), torch.autocast(DEVICE, autocast, autocast is not None):
                yield
        finally:
            for module, training in before.items():
                module.training = training


TRAINING = Mode("training", gradients=True)
INFERENCE = Mode("inference", gradients=False, evaluates=True)
NO_GRAD = Mode("no_grad in training mode", gradients=False, variant=True)


class Subject(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def autocast(self) -> torch.dtype | None: ...

    @property
    def modes(self) -> tuple[Mode, ...]: ...

    def explained(self, mode: Mode) -> list[tuple[Explanation, int]]:
        """The parts of one step, each with the number of times that it runs."""

    def whole(self) -> Problem:
        """With values in all its tensors, on the GPU if there is one."""

    def with_inductor(self, model: Any) -> Callable[..., Any]: ...

    def with_our_kernels(self, model: Any, library: Path | None) -> Callable[..., Any]: ...


class File:
    """A KernelBench problem, as `torch.compile` takes it whole."""

    modes = (TRAINING, INFERENCE, NO_GRAD)

    def __init__(self, path: Path, dtype: torch.dtype | None, autocast: torch.dtype | None) -> None:
        self.path, self.name, self.autocast = path, path.stem, autocast
        problem = read_problem(path, whole=DEVICE != "cpu")

        def moved(x: Tensor) -> Tensor:
            value = x.detach().to(
                "meta" if x.is_meta else DEVICE, dtype if dtype and x.is_floating_point() else x.dtype
            )
            return value.requires_grad_(x.requires_grad)

        model = problem.model if DEVICE == "cpu" else problem.model.to(DEVICE)
        self._problem = Problem(model.to(dtype), *tree_map_only(Tensor, moved, (problem.args, problem.kwargs)))

    def explained(self, mode: Mode) -> list[tuple[Explanation, int]]:
        problem = self._problem
        with blamed_on(self.path), mode.entered(problem.model, self.autocast):
            try:
                return [(explain(problem.model, problem.args, problem.kwargs, None), 1)]
            except torch._dynamo.exc.TorchRuntimeError as error:  # an operator has refused the model's own arguments
                raise InputError(f"the model's forward raised {_cause(error)}") from error

    def whole(self) -> Problem:
        return self._problem

    def with_inductor(self, model: Any) -> Callable[..., Any]:
        return torch.compile(model, dynamic=False)

    def with_our_kernels(self, model: Any, library: Path | None) -> Callable[..., Any]:
        return torch.compile(
            model, backend="coda", dynamic=False, options={"library": str(library)} if library else None
        )


def sharing_parameters(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _cause(error: Exception) -> str:
    """Dynamo's message goes on with advice about Dynamo."""
    lines = str(error).strip().splitlines()
    return next((line.partition(": got ")[2] for line in lines if ": got " in line), lines[0])
