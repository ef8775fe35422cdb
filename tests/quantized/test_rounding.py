import pytest
import torch

from coda_agent.errors import InputError
from coda_agent.quantized import quantize

every_format = pytest.mark.parametrize("format", ["int4", "int8", "fp8"])


@every_format
@pytest.mark.parametrize(("group", "span"), [(32, 32), (96, 96), ("channel", 200), (512, 200)])
@pytest.mark.parametrize("shift", [0, 5])
def test_each_entry_is_within_half_a_step_of_its_own_group(format, group, span, shift):
    dense = (torch.randn(2, 70, 200) + shift) * torch.logspace(-3, 3, 200) * torch.logspace(-3, 3, 70)[:, None]
    errors = (quantize(dense, format, group) - dense).abs()
    for values, error in zip(dense.split(span, -1), errors.split(span, -1), strict=True):
        low, high = values.amin(-1, True).clamp(max=0), values.amax(-1, True).clamp(min=0)
        top = torch.maximum(-low, high)
        steps = {"int4": (high - low) / 15, "int8": top / 127, "fp8": (values.abs() / 8).clamp(min=top / 448 / 512)}
        assert (error <= 0.501 * steps[format]).all()


@every_format
def test_a_tensor_has_one_scale_for_each_expert(format):
    dense = torch.randn(2, 70, 200) * torch.tensor([1, 100])[:, None, None]
    scales = quantize(dense, format, "tensor").unpack()[1]
    assert [len(each.unique()) for each in scales] == [1, 1] and scales[1].min() > 50 * scales[0].max()


@every_format
def test_zeros_and_fp16s_smallest_numbers_survive(format):
    dense = torch.stack([torch.zeros(64), torch.full((64,), 2.0**-24)]).half()
    assert torch.equal(quantize(dense, format), dense)


@every_format
@pytest.mark.parametrize("shape", [(0, 64), (4, 0), (0, 4, 64), (1, 1)])
def test_empty_and_meta_weights_have_the_same_parts(format, shape):
    real, meta = (quantize(torch.ones(shape, device=device), format) for device in ("cpu", "meta"))
    assert [part.shape for part in real.parts()] == [part.shape for part in meta.parts()]
    assert real.dequantize().shape == meta.dequantize().shape == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.full((2, 2), torch.nan), "int8"), "infinite or NaN"),
        ((torch.ones(2, 2, dtype=torch.int32), "int8"), "bf16, fp16 or fp32"),
        ((torch.ones(2), "int8"), r"\[N, K\]"),
        ((torch.ones(2, 2), "nf3"), "'nf3' is not one"),
        ((torch.ones(2, 2), "int4", -1), '"channel" or "tensor", but this is -1'),
    ],
)
def test_what_cannot_be_quantized_is_named(arguments, message):
    with pytest.raises(InputError, match=message):
        quantize(*arguments)
