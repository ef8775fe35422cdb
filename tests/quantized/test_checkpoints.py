"""Checkpoints are written here as hexadecimal digits, so that no arithmetic is shared with the loaders."""

import pytest
import torch

from coda_agent.errors import InputError
from coda_agent.quantized import from_awq, from_gptq

N, K = 24, 96
AWQ, GPTQ, GPTQ_8 = (7, 5, 3, 1, 6, 4, 2, 0), (7, 6, 5, 4, 3, 2, 1, 0), (3, 2, 1, 0)  # from a word's first digit


def words(matrix, digits, less=0):
    def word(fields):
        return int("".join(f"{fields[at]:0{8 // len(digits)}x}" for at in digits), 16) - less

    return torch.tensor(
        [[word(fields) for fields in row] for row in matrix.unflatten(1, (-1, len(digits))).tolist()]
    ).int()


def layer(g_idx, bits=4):
    """Codes [K, N], zero points and scales [groups, N], and the weight [N, K] that they stand for."""
    codes, scales = torch.randint(2**bits, (K, N)), torch.rand(g_idx.max() + 1, N).half()
    zeros = torch.randperm(scales.numel()).view(scales.shape) % 16 if bits == 4 else torch.full(scales.shape, 128)
    return codes, zeros, scales, ((codes - zeros[g_idx]) * scales[g_idx]).T


def awq(group=32):
    codes, zeros, scales, value = layer(torch.arange(K) // group)
    return (words(codes, AWQ), words(zeros, AWQ), scales), value


def gptq(g_idx, bits=4, checkpoint_format="gptq"):
    codes, zeros, scales, value = layer(g_idx, bits)
    digits, ones = (GPTQ, 0x11111111) if bits == 4 else (GPTQ_8, 0x01010101)
    return (words(codes.T, digits).T, words(zeros, digits, ones * (checkpoint_format == "gptq")), scales), value


@pytest.mark.parametrize("group", [32, K])
def test_awq_loads_exactly(group):
    tensors, value = awq(group)
    assert torch.equal(from_awq(*tensors), value)
    assert from_awq(*tensors, dtype=torch.bfloat16).dtype == torch.bfloat16


@pytest.mark.parametrize("checkpoint_format", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("group", [32, 64, K])
def test_gptq_loads_exactly_with_a_short_last_group_too(checkpoint_format, bits, group):
    g_idx = torch.arange(K) // group
    tensors, value = gptq(g_idx, bits, checkpoint_format)
    assert torch.equal(from_gptq(*tensors, g_idx, checkpoint_format=checkpoint_format), value)
    if K % group == 0:
        assert torch.equal(from_gptq(*tensors, checkpoint_format=checkpoint_format), value)


def test_act_order_is_refused_unless_the_columns_may_be_sorted():
    g_idx = (torch.arange(K) // 32)[torch.randperm(K)]
    tensors, value = gptq(g_idx)
    with pytest.raises(InputError, match=r"act-order.*sort_columns=True"):
        from_gptq(*tensors, g_idx)
    assert torch.equal(from_gptq(*tensors, g_idx, sort_columns=True), value[:, g_idx.argsort(stable=True)])


def test_stacked_experts_load_as_one_weight():
    g_idx = torch.arange(K) // 32
    for load, experts in ((from_awq, [awq(), awq()]), (from_gptq, [gptq(g_idx), gptq(g_idx)])):
        tensors, values = zip(*experts, strict=True)
        assert torch.equal(load(*map(torch.stack, zip(*tensors, strict=True))), torch.stack(values))


G_IDX = torch.arange(K) // 32


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda w, z, s: from_awq(w, z, s), r"AWQ's GEMM packing is .* but these are \[12, 24\], \[3, 3\], \[3, 24\]"),
        (lambda w, z, s: from_gptq(*awq()[0]), "GPTQ's packing is"),
        (lambda w, z, s: from_gptq(w, s, z), "`qzeros` is a matrix of int32"),
        (lambda w, z, s: from_gptq(w, z[:2], s), "GPTQ's packing is"),
        (lambda w, z, s: from_gptq(w[:-1], z, s), "3 scales do not split a row of 88"),
        (lambda w, z, s: from_gptq(w[:, :16], z[:, :1], s[:, :16]), "4 or 8 bits.* has 2"),
        (lambda w, z, s: from_gptq(w, z, s, G_IDX[:-1]), "`g_idx` is 96 integers"),
        (lambda w, z, s: from_gptq(w, z, s, G_IDX + 1), "does not share"),
        (lambda w, z, s: from_gptq(w, z, s, torch.arange(K) // 48), "does not share"),
        (lambda w, z, s: from_gptq(w, z, s, checkpoint_format="marlin"), "'marlin'"),
        (lambda w, z, s: from_gptq(w, z, s.float() * 1e9, dtype=torch.float16), "infinite"),
        (lambda *_: from_gptq(*gptq(G_IDX, 8)[0], checkpoint_format="gptq_v2"), "from 127 to 127"),
    ],
)
def test_a_malformed_checkpoint_is_named(load, message):
    with pytest.raises(InputError, match=message):
        load(*gptq(G_IDX)[0])
