import pytest
import torch

from coda_agent.errors import InputError
from coda_agent.primitives.ir import Quantization
from coda_agent.tasks import draw, exact, meta_arguments
from tests.tasks.samples import make_task

SIZES = {"M": 3, "N": 5, "K": 200}
PREPARE = """\
prepare: |
  def prepare(N, K):
      from coda_agent.quantized import quantize
      w = torch.ones(N, K).bfloat16()
      return {"w": %s}
"""


def quantized(how="int4", type="bf16[N, K]", extra=""):
    inputs = {"x": "bf16[M, K]", "w": f'{{type: "{type}", quantized: {how}}}'}
    body = "assert not hasattr(w, 'quantization')\nreturn x @ w.T"
    return make_task(inputs, body, "{M: 16, N: 512, K: 1024}", extra)


@pytest.mark.parametrize(
    ("how", "held"),
    [
        ("int4", ("int4", 128)),
        ("{format: int8, group: 32}", ("int8", 32)),
        ("{format: fp8, group: tensor}", ("fp8", 256)),
        ("{format: nf4, nested: true}", ("nf4", 64, torch.bfloat16, True)),
    ],
)
def test_a_kernel_gets_the_quantized_weight_and_the_reference_its_value(how, held):
    task = quantized(how)
    x, w = draw(task, SIZES)
    assert w.quantization == meta_arguments(task, SIZES)[1].quantization == Quantization(*held)
    assert torch.equal(task.reference(x, w)[0], x @ w.dequantize().T)
    assert torch.equal(exact(task, (x, w))[0], x.double() @ w.dequantize().double().T)


def test_the_format_and_the_group_are_part_of_the_digest():
    digests = [
        quantized(how).digest for how in ("int4", "{format: int4, group: 128}", "{format: int4, group: 64}", "fp8")
    ]
    assert digests[0] == digests[1] and len(set(digests)) == 3


@pytest.mark.parametrize("made", ["w", "quantize(w, 'int8')"])
def test_prepare_may_give_a_weight_plain_or_quantized_as_declared(made):
    w = draw(quantized("int8", extra=PREPARE % made), SIZES)[1]
    assert w.quantization.format == "int8" and (w.float() - 1).abs().max() < 0.01
    with pytest.raises(InputError, match=r"returned QuantizedTensor\(fp8.*quantized to int8"):
        draw(quantized("int8", extra=PREPARE % "quantize(w, 'fp8')"), SIZES)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"how": "int3"}, "unknown format `int3`"),
        ({"how": "{group: 64}"}, "format"),
        ({"how": "{format: int4, group: 100}"}, "multiple of 16"),
        ({"how": "{format: int4, group: row}"}, '"channel" or "tensor"'),
        ({"how": "{format: nf4, nested: 1}"}, "true or false"),
        ({"how": "{format: int4, nested: true}"}, "only nf4 and fp4"),
        ({"how": "nf4", "type": "bf16[2, N, K]"}, "3 dimensions"),
        ({"type": "int32[N, K]"}, "floats of"),
        ({"type": "bf16[K]"}, "floats of"),
        ({"type": "int4[N, K]"}, "quantized: int4"),
        ({"extra": "gradients: [x]"}, "backward task cannot have the quantized input `w`"),
    ],
)
def test_a_mistaken_declaration_is_refused_with_its_line(given, message):
    with pytest.raises(InputError, match=rf"sample.yaml:\d+.*{message}"):
        quantized(**given)
