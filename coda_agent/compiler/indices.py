"""Raises for a bad label, position or expert, and keeps the GPU busy meanwhile. Kernels only turn one into NaN."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from coda_agent.primitives.ir import IndexCheck
from coda_agent.primitives.meaning import check_indices

MAX_REMEMBERED = 1024


class IndexChecker:
    """One check of one executable. It remembers the GPU tensors that have passed, until PyTorch writes to them."""

    def __init__(self, check: IndexCheck, device: torch.device) -> None:
        self.check, self.device = check, device
        self._passed: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by address
        self._arrived = None if device.type == "cpu" else torch.Event(device)

    def begin(self, tensor: Tensor) -> Callable[[], None] | None:
        """Sends the indices in `tensor` to the host. What is returned waits for that, and for no later kernel."""
        if self._arrived is None:
            return functools.partial(check_indices, self.check, self.check.indices.of(tensor))
        owner = tensor if tensor._base is None else tensor._base
        passed = self._passed.get(tensor.data_ptr())
        if (
            passed and passed[0]() is owner and passed[1] == owner._version
        ) or torch.cuda.is_current_stream_capturing():
            return None
        copy, arrived = self.check.indices.of(tensor).to("cpu", non_blocking=True), self._arrived
        arrived.record(torch.accelerator.current_stream(self.device.index))
        # PyTorch does not count writes to a tensor that was made in inference mode.
        version = None if owner.is_inference() else owner._version

        def finish() -> None:
            arrived.synchronize()
            array: Any = copy.numpy()  # whose comparisons cost a fraction of PyTorch's
            check_indices(self.check, array)
            if len(self._passed) == MAX_REMEMBERED:
                self._passed.clear()
            if version is not None:
                self._passed[tensor.data_ptr()] = weakref.ref(owner), version

        return finish
