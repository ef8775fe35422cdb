"""The device that programs are judged on."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from coda_agent.compiler import Target
from coda_agent.compiler.runtime.lock import DeviceLock
from coda_agent.compiler.runtime.timer import Clock
from coda_agent.compiler.toolchain.cache import cache_dir
from coda_agent.errors import InputError, MachineError
from coda_agent.evaluator.roofline import H200, Roofline


@dataclass(frozen=True)
class Machine:
    """`target` and `roofline` are what profiles speak of: with no GPU, and so no `clock`, an H200."""

    name: str
    device: torch.device
    target: Target
    roofline: Roofline
    lock: DeviceLock
    clock: Clock | None


def find_machine(device: str | None = None, waiting: Callable[[], None] = lambda: None) -> Machine:
    """By default the current GPU, if there is one. A named one becomes current. `waiting` runs while it is busy."""
    kind, _, number = (device or ("cuda" if torch.cuda.is_available() else "cpu")).partition(":")
    if kind not in ("cpu", "cuda") or (number and not number.isdecimal()):
        raise InputError(f"`{device}` is not a device: use cpu, cuda or cuda:N")
    if kind == "cpu":
        return Machine("cpu", torch.device("cpu"), Target.named("sm_90"), H200, DeviceLock(None), None)
    if int(number or 0) >= torch.cuda.device_count():
        raise MachineError(f"there is no device {device}: PyTorch sees {torch.cuda.device_count()} GPUs")
    gpu = torch.device("cuda", int(number or torch.cuda.current_device()))
    torch.cuda.set_device(gpu)
    os.environ.setdefault("TRITON_HOME", str(cache_dir()))  # the rivals' Triton would write to the home folder
    lock = DeviceLock.of(gpu)
    lock.waiting = waiting
    return Machine(torch.cuda.get_device_name(gpu), gpu, Target.of(gpu), Roofline.of(gpu), lock, Clock(gpu))
