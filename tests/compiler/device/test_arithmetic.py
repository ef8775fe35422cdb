import pytest
import torch

from coda_agent.compiler.runtime import interpreter
from coda_agent.compiler.toolchain.emitted import Emitted, Parameter
from coda_agent.primitives.dropout import kept

SOURCE = """\
import triton
import triton.language as tl

from coda_agent.compiler.device import arithmetic


@triton.jit
def kernel(out, first, seed, p):
    lanes = tl.arange(0, 256)
    tl.store(out + lanes, arithmetic.kept(arithmetic.dropout_keys(seed, p), first + lanes).to(tl.int8))
"""
TYPES = {"out": "*i8", "first": "i64", "seed": "i64", "p": "fp32"}


@pytest.mark.parametrize("first", [2**31 - 99, 2**32 - 99, 2**33 - 99, 2**47 + 1])
def test_dropouts_counter_carries_into_its_high_word(first):
    out, seed = torch.zeros(256, dtype=torch.bool), -(2**50) - 5
    kernel = Emitted(SOURCE, tuple(Parameter(name, type, None) for name, type in TYPES.items()), 1, ())
    interpreter.run(kernel, [out.data_ptr(), first, seed, 0.5])
    assert torch.equal(out, kept(first + torch.arange(256), 0.5, torch.tensor(seed)))
