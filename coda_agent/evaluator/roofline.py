"""The least time that a launch can take: its arithmetic at the peak rate, or its bytes at the peak bandwidth."""

from dataclasses import dataclass

import torch
import triton

# Dense 16-bit tensor-core operations a multiprocessor a clock, by compute capability.
_TENSOR_RATES = {(7, 0): 1024, (7, 5): 1024, (8, 0): 2048, (8, 6): 1024, (8, 9): 1024, (9, 0): 4096, (12, 0): 1024}
_FASTEST_TENSOR_RATE = 8192
_FP32_RATE = 256


@dataclass(frozen=True)
class Roofline:
    """Peaks at the boost clock, so they are true ceilings. A chip at its power limit sustains about two thirds."""

    clocks: float  # a second, over all multiprocessors
    tensor_rate: int
    bandwidth: float  # bytes a second
    cache_bytes: int

    @staticmethod
    def of(device: torch.device) -> "Roofline":
        chip = torch.cuda.get_device_properties(device)
        rates = triton.runtime.driver.active.utils.get_device_properties(device.index)  # kHz, and bits
        return Roofline(
            clocks=chip.multi_processor_count * rates["sm_clock_rate"] * 1e3,
            tensor_rate=_TENSOR_RATES.get((chip.major, chip.minor), _FASTEST_TENSOR_RATE),
            bandwidth=2 * rates["mem_clock_rate"] * 1e3 * rates["mem_bus_width"] / 8,
            cache_bytes=chip.L2_cache_size,
        )

    def compute_us(self, flops: int, dtype: torch.dtype | None) -> float:
        rate = self.tensor_rate
        if dtype == torch.float32:
            rate = rate // 2 if torch.backends.cuda.matmul.fp32_precision == "tf32" else _FP32_RATE
        return 1e6 * flops / (rate * self.clocks)

    def memory_us(self, size: int) -> float:
        return 1e6 * size / self.bandwidth


H200 = Roofline(clocks=132 * 1.98e9, tensor_rate=4096, bandwidth=4.8e12, cache_bytes=50 << 20)
