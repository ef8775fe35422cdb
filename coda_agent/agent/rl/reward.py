"""A verdict as a number from 0 to 1. Every correct program gets at least a half, and every other less."""

import warnings
from collections.abc import Mapping, Sequence
from statistics import geometric_mean
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from coda_agent.agent.extract import find_program, fingerprint
from coda_agent.agent.judges import WarmJudge
from coda_agent.agent.step import storable
from coda_agent.errors import InputError, MachineError
from coda_agent.evaluator import Evaluator, Verdict, headline
from coda_agent.evaluator.roofline import H200
from coda_agent.tasks import Sizes, Task, load_task, meta_arguments, parse_task

_FAILED_AT = {"parse": 0.05, "verify": 0.1, "algebra": 0.2}
_FAILED_LATER = 0.3
_CORRECT = 0.5

Completion = str | Sequence[Mapping[str, Any]]


class KernelReward(WarmJudge):
    """A reward function in TRL's form. The dataset's `task` column holds a task's YAML, name or path.

    A program that the machine or the compiler failed gets None, which TRL leaves out.
    """

    __name__ = "kernel_reward"  # TRL logs a reward under this

    def __init__(self, evaluator: Evaluator | None = None, *, confirm: bool = True, device: str | None = None) -> None:
        super().__init__(evaluator, device=device)
        self._confirm = confirm

    def __call__(
        self, prompts: object = None, completions: Sequence[Completion] = (), *, task: Sequence[str], **_: object
    ) -> list[float | None]:
        if isinstance(task, str) or len(task) != len(completions):
            raise InputError(f"`task` must be a list with one entry for each of the {len(completions)} completions")
        tasks = {text: parse_task(text, "task") if ":" in text else load_task(text) for text in set(task)}
        known: dict[tuple[str, str], float | None] = {}
        rewards = []
        for completion, text in zip(completions, task, strict=True):
            program = find_program(storable(_text_of(completion)))
            if program is not None and (key := (text, fingerprint(program))) not in known:
                known[key] = self._reward(program, tasks[text])
            rewards.append(0.0 if program is None else known[key])
        return rewards

    def _reward(self, program: str, task: Task) -> float | None:
        try:
            verdict = self.evaluate(task, program)
            if verdict.correct and self._confirm:
                verdict = self.evaluate(task, program, confirm=True)
        except (MachineError, OSError) as error:
            warnings.warn(f"a program gets no reward, since the machine failed: {error}", stacklevel=1)
            return None
        if verdict.failure and verdict.failure.ours:
            warnings.warn(f"a program gets no reward, through no fault of its own: {headline(verdict)}", stacklevel=1)
        if verdict.correct and not verdict.measured:
            warnings.warn("with no GPU, an estimate stands for speed in this reward", stacklevel=1)
        return grade(verdict, task)


def grade(verdict: Verdict | None, task: Task) -> float | None:
    """A reply with no program has no verdict. A fault of ours says nothing of the program, so it has no grade."""
    if verdict is None:
        return 0.0
    if verdict.failure and verdict.failure.ours:
        return None
    if not verdict.correct:
        return _FAILED_AT.get(verdict.stage, _FAILED_LATER)
    if verdict.speedup is not None:
        ours, theirs = 1.0, verdict.speedup
    else:
        ours, theirs = verdict.time_us or 0.0, geometric_mean([_par_us(task, sizes) for sizes in task.shapes])
    return _CORRECT + (1 - _CORRECT) * theirs / (ours + theirs)


def _par_us(task: Task, sizes: Sizes) -> float:
    """The roofline of the reference's products and inputs. Against its own, a program could waste work for free."""
    arguments = meta_arguments(task, sizes)
    size = sum(value.nbytes for value in arguments if isinstance(value, torch.Tensor))
    try:
        with FlopCounterMode(display=False) as counter:
            task.reference(*arguments)
        flops = counter.get_total_flops()
    except InputError:  # the reference reads its inputs' values, and meta tensors have none
        flops = 0
    return max(H200.compute_us(flops, task.dtype), H200.memory_us(max(1, size)))


def _text_of(completion: Completion) -> str:
    if isinstance(completion, str):
        return completion
    content = (completion[-1].get("content") or "") if completion else ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
