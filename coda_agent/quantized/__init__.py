"""Weights in 4 or 8 bits, which kernels multiply by and PyTorch sees as their dequantized value."""

from coda_agent.quantized.checkpoints import from_awq, from_bitsandbytes, from_compressed_tensors, from_gptq
from coda_agent.quantized.codes import from_codes
from coda_agent.quantized.rounding import quantize
from coda_agent.quantized.tensor import QuantizedTensor

__all__ = [
    "QuantizedTensor",
    "from_awq",
    "from_bitsandbytes",
    "from_codes",
    "from_compressed_tensors",
    "from_gptq",
    "quantize",
]
