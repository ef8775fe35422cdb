import copy
import io
import pickle
import zlib

import pytest
import torch
import torch.nn.functional as F

from coda_agent.compiler import Kernel
from coda_agent.errors import InputError
from coda_agent.primitives.ir import Quantization
from coda_agent.quantized import QuantizedTensor, from_codes, quantize, tensor
from coda_agent.tasks import builtin_solution

every_format = pytest.mark.parametrize("format", ["int4", "int8", "fp8"])


def weight(*shape, format="int4", group=32):
    return quantize(torch.randn(shape).bfloat16(), format, group)


def assert_same(got, want):
    assert isinstance(got, QuantizedTensor) and got.quantization == want.quantization
    assert torch.equal(got.dequantize().cpu(), want.dequantize().cpu())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad, torch.inference_mode])
def test_pytorch_computes_with_its_value(mode):
    layer, x, ids = weight(3, 70, 200), torch.randn(5, 200).bfloat16(), torch.tensor([2, 0])
    for use in (
        lambda w: x @ w[1].T,
        lambda w: F.linear(x, w[-1]),
        lambda w: x @ w.mT,
        lambda w: w[ids],
        lambda w: w[:, 3:9],
        lambda w: w.double(),
        lambda w: torch.cat([each * 2 for each in w]),
    ):
        with mode():
            got = use(layer)
        assert type(got) is torch.Tensor and torch.equal(got, use(layer.dequantize()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_copies_moves_and_experts_stay_quantized(mode):
    layer = weight(4, 70, 200)
    with mode():
        for same in (layer.clone(), layer.detach(), layer.to("cpu", copy=True), layer.bfloat16(), copy.deepcopy(layer)):
            assert_same(same, layer)
        for index in (2, slice(1, 3), slice(None, None, 2)):
            assert isinstance(layer[index], QuantizedTensor)
            assert torch.equal(layer[index].dequantize(), layer.dequantize()[index])
        assert all(part.is_meta for part in layer.to("meta").parts())


@pytest.mark.parametrize("shape", [(5, 64, 64), (300, 64)])
@pytest.mark.parametrize("group", [32, "tensor"])
def test_a_large_weight_is_worked_on_in_pieces_with_the_same_result(shape, group, monkeypatch):
    dense = torch.randn(shape).half()
    whole = quantize(dense, "int4", group).dequantize()
    monkeypatch.setattr(tensor, "_PIECE", 2 * 64 * 64)
    assert len(list(tensor.pieces(dense.shape))) == 3
    assert torch.equal(quantize(dense, "int4", group).dequantize(), whole)


@every_format
def test_it_is_saved_packed_and_loads_without_running_code(format):
    w, file = weight(256, 512, format=format, group=128), io.BytesIO()
    torch.save({"w": w}, file)
    assert w.nbytes < file.tell() < w.nbytes + 4096 < 0.55 * w.dequantize().nbytes
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["w"], w)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="meta")["w"].is_meta
    assert_same(pickle.loads(pickle.dumps(w)), w)


@pytest.mark.parametrize(("format", "size", "checksum"), [("int4", 2048, 0x8F66041C), ("int8", 4096, 0x91F8865F)])
def test_saved_bytes_keep_their_meaning(format, size, checksum):
    """If the packing changes, `restore` must convert the files that have this one."""
    codes, scales = (torch.arange(size) % 251).byte().view(1, 1, -1), torch.arange(1.0, 65).view(1, 1, -1)
    parts = (codes, scales, scales.byte() % 16) if format == "int4" else (codes, scales)
    value = QuantizedTensor(parts, (64, 64), Quantization(format, 64)).dequantize()
    assert zlib.crc32(str(value.long().tolist()).encode()) == checksum


def test_scales_that_are_wider_than_the_weight_survive_copies_and_files():
    w = from_codes(torch.randint(16, (2, 8, 64)), torch.rand(2, 8, 2), format="int4", dtype=torch.bfloat16)
    file = io.BytesIO()
    torch.save(w, file)
    for same in (w.clone(), w[:], torch.load(io.BytesIO(file.getvalue()))):
        assert_same(same, w)
        assert (same.dtype, same.unpack()[1].dtype) == (torch.bfloat16, torch.float32)


def test_a_file_in_another_order_of_codes_is_refused():
    restore, (*saved, (codes, scales), _) = weight(8, 64).__reduce_ex__(2)
    with pytest.raises(InputError, match="order of codes"):
        restore(*saved, (codes[::-1], scales))


def test_it_serves_as_a_modules_weight():
    def linear(w):
        module = torch.nn.Linear(64, 8, bias=False)
        module.weight = torch.nn.Parameter(w, requires_grad=False)
        return module

    first, second, x = linear(weight(8, 64)), linear(weight(8, 64)), torch.randn(2, 64).bfloat16()
    second.load_state_dict(first.state_dict())
    assert torch.equal(copy.deepcopy(second)(x), x @ first.weight.dequantize().T)
    assert not first.weight.is_shared() and first.share_memory().weight.is_shared()
    assert all(part.is_meta for part in second.to("meta").weight.parts())
    with pytest.raises(RuntimeError, match="cannot be copied"):
        first.load_state_dict({"weight": weight(8, 64, format="int8")})


def test_torch_compile_traces_its_value():
    w, x = weight(70, 200), torch.randn(5, 200).bfloat16()
    assert torch.equal(torch.compile(lambda x, w: x @ w.T, fullgraph=True, backend="aot_eager")(x, w), x @ w.T)


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.mul_(2),
        lambda w: w.t_(),
        lambda w: w.resize_(128, 128),
        lambda w: w.copy_(w.dequantize()),
        lambda w: torch.neg(w.dequantize(), out=w),
        lambda w: w.__setitem__(0, 1),
        lambda w: setattr(w, "data", weight(128, 128)),
    ],
)
def test_writing_to_it_is_an_error(write):
    with pytest.raises(InputError, match="read-only"):
        write(weight(8, 64))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, s, z: {"parts": (c[:1], s, z)}, r"packed codes of int4\[70, 200\] are torch.uint8\[2, 4, 2048\]"),
        (lambda c, s, z: {"parts": (c, s[:, :-1], z)}, "packed scales"),
        (lambda c, s, z: {"parts": (c, s, z.int())}, "packed zeros"),
        (lambda c, s, z: {"parts": (c.to("meta"), s, z)}, "on meta"),
        (lambda c, s, z: {"parts": (c, s)}, "codes, scales, zeros"),
        (lambda c, s, z: {"parts": (c, s[:1].expand_as(s), z)}, "not contiguous"),
        (lambda c, s, z: {"parts": (F.pad(c.flatten(), (1, 0))[1:].view_as(c), s, z)}, "16-byte boundary"),
        (lambda *_: {"shape": (129, 200)}, "packed codes"),
        (lambda *_: {"quantization": Quantization("int4", 128, torch.float16)}, "cannot serve a weight of"),
        (lambda *_: {"quantization": Quantization("int4", 16)}, "packed scales"),
        (lambda *_: {"quantization": Quantization("int4", 48)}, "16, 32 or a multiple of 64"),
    ],
)
def test_parts_that_do_not_fit_are_refused(change, message):
    w = weight(70, 200)
    with pytest.raises(InputError, match=message):
        QuantizedTensor(**{"parts": w.parts(), "shape": w.shape, "quantization": w.quantization} | change(*w.parts()))


def test_shrinking_a_part_does_not_shrink_what_a_kernel_reads():
    kernel, x, w = Kernel(builtin_solution("gemm_int4")), torch.randn(2, 64).bfloat16(), weight(8, 64)
    before = kernel(x, w)
    w.parts()[0].set_(torch.zeros(1, 1, 16, dtype=torch.uint8))
    assert torch.equal(kernel(x, w), before)


def test_a_kernel_takes_it_in_inference_mode():
    with torch.inference_mode():
        x, w = torch.eye(64).bfloat16(), weight(8, 64)
        assert torch.equal(Kernel(builtin_solution("gemm_int4"))(x, w), w.T)


@pytest.mark.gpu
@every_format
def test_it_moves_to_a_gpu_and_is_quantized_there_as_closely(format):
    dense = torch.randn(3, 70, 200).bfloat16()
    here, there = quantize(dense, format, 32), quantize(dense.cuda(), format, 32)
    assert_same(here.cuda(), here)
    assert_same(there.cpu(), there)
    assert (there.cpu() - dense).float().norm() < 1.02 * (here - dense).float().norm()
