"""NF4 and FP4, against bitsandbytes' own dequantization."""

import io

import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit

from coda_agent.errors import InputError
from coda_agent.quantized import from_bitsandbytes, from_codes, quantize


@pytest.fixture(autouse=True)
def uncompiled():
    """On a CPU bitsandbytes compiles some of its own functions, which takes long."""
    with torch.compiler.set_stance("force_eager"):
        yield


def weight(*shape, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    return (torch.randn(shape, generator=generator) * torch.rand(shape[0], 1, generator=generator)).to(dtype)


def layer(**options):
    made = bnb.nn.Linear4bit(192, 100, quant_type="nf4", **options)
    return made.to("cpu")  # which quantizes it


@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("shape", "group", "dtype", "storage"),
    [
        ((130, 256), 64, torch.bfloat16, torch.uint8),
        ((96, 192), 128, torch.float32, torch.bfloat16),
        ((37, 51), 32, torch.float16, torch.float32),
    ],
)
def test_a_weight_has_the_bits_of_bitsandbytes_own_dequantization(format, nested, shape, group, dtype, storage):
    options = {"blocksize": group, "compress_statistics": nested, "quant_type": format, "quant_storage": storage}
    codes, state = quantize_4bit(weight(*shape, dtype=dtype), **options)
    loaded = from_bitsandbytes(codes, state)
    assert torch.equal(loaded.dequantize(), dequantize_4bit(codes, state))
    assert [part.data_ptr() for part in loaded.parts()[:2]] == [codes.data_ptr(), state.absmax.data_ptr()]


def test_a_layers_parameter_and_its_checkpoint_load_alike_and_survive_saving():
    made = layer()
    tensors = {f"layers.0.up.{name}": x for name, x in made.state_dict().items()}
    beside = {name: x for name, x in tensors.items() if name.startswith("layers.0.up.weight.")}
    loaded = from_bitsandbytes(tensors["layers.0.up.weight"], beside, dtype=torch.bfloat16)
    torch.save(loaded, file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    wanted = dequantize_4bit(made.weight.data, made.weight.quant_state)
    assert torch.equal(from_bitsandbytes(made.weight).dequantize(), wanted)
    assert saved.quantization == loaded.quantization and torch.equal(saved.dequantize(), wanted.bfloat16())


@pytest.mark.parametrize("format", ["nf4", "fp4"])
@pytest.mark.parametrize("nested", [False, True])
def test_quantizing_is_as_close_as_bitsandbytes_and_gives_tensors_that_it_reads(format, nested):
    plain = weight(131, 200, dtype=torch.float32)
    ours = quantize(plain, format, nested=nested)
    theirs = dequantize_4bit(*quantize_4bit(plain, compress_statistics=nested, quant_type=format))
    assert (ours.dequantize() - plain).norm() <= 1.01 * (theirs - plain).norm()
    codes, scales, *nesting = ours.parts()
    second = QuantState(nesting[0], code=nesting[1], blocksize=256, dtype=torch.float32) if nested else None
    state = QuantState(scales, plain.shape, None, 64, format, plain.dtype, nesting[2] if nested else None, second)
    assert torch.equal(ours.dequantize(), dequantize_4bit(codes[:, None], state))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"absmax": None}, "lacks absmax"),
        ({"shape": (100, 256)}, "the packed codes"),
        ({"shape": (2, 50, 192)}, "is \\[N, K\\]"),
        ({"quant_type": "af4"}, "load in nf4 or fp4"),
        ({"quant_type": "fp4"}, "`quant_map` is not that of fp4"),
        ({"nested_blocksize": 128}, "blocks of 256"),
        ({"nested_offset": float("nan")}, "infinite or NaN"),
        ({"other.absmax": torch.ones(3)}, "several layers"),
        ({"quant_state.bitsandbytes__nf4": torch.ones(3).byte()}, "JSON"),
    ],
)
def test_a_wrong_state_is_refused_with_its_cause(change, cause):
    made = layer()
    with pytest.raises(InputError, match=cause):
        from_bitsandbytes(made.weight, made.weight.quant_state.as_dict() | change)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda w: from_bitsandbytes(w), "is a QuantState"),
        (lambda w: quantize(w, "nf4", 192), "power of two"),
        (lambda w: quantize(w, "nf4", "channel"), "power of two"),
        (lambda w: quantize(w[None], "fp4"), "3 dimensions"),
        (lambda w: quantize(w, "int4", nested=True), "only nf4 and fp4"),
        (lambda w: from_codes(w.byte(), w[0, 0], format="nf4"), "from_bitsandbytes"),
    ],
)
def test_what_a_format_lacks_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call(weight(8, 192))
