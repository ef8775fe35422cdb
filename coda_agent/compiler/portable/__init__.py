"""The portable back end: plain Triton, for any GPU and for the interpreter."""

from coda_agent.compiler.portable.emitter import emit
from coda_agent.compiler.portable.operands import fp32_precision

__all__ = ["emit", "fp32_precision"]
