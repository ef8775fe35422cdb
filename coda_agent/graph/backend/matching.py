"""Warns of a library's entries that match nothing, as soon as that can be known.

A model may arrive as many graphs, and a process may never run some of the passes that a library has entries for.

- A library lists every region of its model. If it has none of those in a model's first graph, it is for another.
- Otherwise, all of a training step's graphs have been seen once its backward pass ends.
- Inference has no such moment, so a process that never trains is told when it exits.
"""

import atexit
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from coda_agent.graph.library import Library

_TRAINING = ("forward", "backward")
_watches: dict[tuple[object, str], "Watch"] = {}


class Watch:
    def __init__(self, library: Library) -> None:
        self.library = library
        self.settled: set[str] = set()  # the keys that have been matched, or warned of
        self.passes: set[str] = set()
        self.callers: list[object] = []
        self.due = False  # a training graph has been compiled since the last backward pass ended
        atexit.register(self._end_process)

    @staticmethod
    def of(library: Library) -> "Watch":
        if (key := (library.folder.resolve(), library.digest)) not in _watches:
            _watches[key] = Watch(library)
        return _watches[key]

    def follow(self, run: Callable[..., Any], met: Sequence[Sequence[str]], caller: object) -> Callable[..., Any]:
        """Notes a new graph. `met` has each of its regions' pass and key. One model's graphs share a `caller`."""
        passes, keys = {pass_name for pass_name, _ in met}, {key for _, key in met}
        self.passes |= passes
        self.settled |= keys
        if met and not any(caller is earlier for earlier in self.callers):
            self.callers.append(caller)
            if keys.isdisjoint(entry.key for entry in self.library.entries):
                self._report(passes, again=True)
        self.due |= torch.is_grad_enabled()

        def followed(*arguments: Any) -> Any:
            outputs = run(*arguments)
            if self.due:
                self._await_backward(outputs)
            return outputs

        return followed if torch.is_grad_enabled() else run

    def _await_backward(self, outputs: Any) -> None:
        def queue(*_: Any) -> None:
            torch.autograd.Variable._execution_engine.queue_callback(self._end_step)

        if torch._C._current_graph_task_id() >= 0:  # a checkpoint recomputes, and may begin a backward pass of its own
            queue()
        elif node := next((x.grad_fn for x in tree_leaves(outputs) if getattr(x, "grad_fn", None)), None):
            node.register_prehook(queue)

    def _end_step(self) -> None:
        self.due = False
        self._report(_TRAINING)

    def _end_process(self) -> None:
        if self.passes.isdisjoint(_TRAINING):
            self._report(self.passes)

    def _report(self, passes: Collection[str], again: bool = False) -> None:
        solved = [entry for entry in self.library.entries if entry.source and set(entry.passes) & set(passes)]
        if unmatched := [entry for entry in solved if again or entry.key not in self.settled]:
            self.settled |= {entry.key for entry in unmatched}
            warnings.warn(
                f"the library {self.library.folder} has entries that match nothing in this model: "
                f"{', '.join(entry.name for entry in unmatched)}. It is for another model, or the model, its dtypes or "
                "PyTorch have changed. Run `coda-agent optimize` again",
                stacklevel=1,
            )
