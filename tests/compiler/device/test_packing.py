import pytest
import torch

from coda_agent.compiler.device import packing
from coda_agent.compiler.device.packing import BLOCK, ROW, K
from coda_agent.compiler.layout.registers import accumulator
from coda_agent.quantized.packing import pack_codes, pack_scales, unpack_codes, unpack_scales

OPERAND = accumulator(BLOCK, BLOCK)  # wgmma lays out its register operand as it does its accumulator
SHAPES = [(1, 1), (64, 64), (70, 200), (3, 130, 96)]


def positions(order, axis, count):
    return eval(packing.position(order, axis, "index"), {"index": torch.arange(count)})


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", SHAPES)
def test_codes_unpack_as_they_were_and_lie_where_the_index_arithmetic_says(shape, bits):
    codes = torch.randint(2**bits, shape, dtype=torch.uint8)
    packed, order, (rows, depth) = pack_codes(codes, bits), packing.code_order(bits), shape[-2:]
    assert packed.shape == packing.codes_shape(shape, bits)
    assert torch.equal(unpack_codes(packed, bits, rows, depth), codes)
    bit = (positions(order, ROW, rows)[:, None] + positions(order, K, depth)) * bits
    found = packed[..., torch.arange(rows)[:, None] // BLOCK, torch.arange(depth) // BLOCK, bit // 8]
    assert torch.equal((found >> bit % 8) % 2**bits, codes.long())


@pytest.mark.parametrize("shape", SHAPES)
def test_scales_unpack_as_they_were_and_lie_where_the_index_arithmetic_says(shape):
    scales = torch.randn(shape)
    packed, (rows, groups) = pack_scales(scales), shape[-2:]
    assert packed.shape == packing.scales_shape(shape, groups)
    assert torch.equal(unpack_scales(packed, rows), scales)
    within = positions(packing.scale_order(), ROW, rows)[:, None]
    assert torch.equal(packed[..., torch.arange(rows)[:, None] // BLOCK, torch.arange(groups), within], scales)


@pytest.mark.parametrize("bits", [4, 8])
def test_each_thread_of_the_operand_has_the_next_sixteen_bytes(bits):
    order, in_vector = packing.code_order(bits), {4: 5, 8: 4}[bits]
    assert set(order[:in_vector]) <= OPERAND.registers
    assert order[in_vector : in_vector + 7] == (*OPERAND.lanes, *OPERAND.warps)
