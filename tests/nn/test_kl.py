import math
from functools import partial

import pytest
import torch

from coda_agent.errors import InputError
from coda_agent.nn import linear_kl
from coda_agent.nn.loss import kl_statistics
from coda_agent.nn.sweeps import Options
from tests.nn.comparing import assert_as_accurate, assert_same, error, results
from tests.nn.test_loss import plain_logits

pytestmark = pytest.mark.usefixtures("untuned")
STUDENT, TEACHER = ("student", "w_student", "student_bias"), ("teacher", "w_teacher", "teacher_bias")
# The ways to the gradients: what is frozen, and the reduction.
WAYS = {
    "rows": (TEACHER, "none"),
    "mean": (TEACHER, "mean"),
    "frozen head": (STUDENT[1:] + TEACHER, "none"),
    "both heads": ((), "sum"),
    "reverse mean": (STUDENT, "mean"),
    "reverse frozen head": (STUDENT + TEACHER[1:], "none"),
}


def ways(*names):
    return pytest.mark.parametrize(("frozen", "reduction"), [WAYS[name] for name in names], ids=names)


def draw(rows=(3, 7), widths=(24, 40), classes=131, dtype=torch.float32, device="cpu"):
    tensors = {}
    for (x, weight, _), width in zip((STUDENT, TEACHER), widths, strict=True):
        tensors |= {x: torch.randn(*rows, width), weight: 3 * torch.randn(classes, width) / width**0.5}
    return {name: t.to(device, dtype) for name, t in tensors.items()} | {"mask": torch.rand(rows).to(device) < 0.8}


def plain(
    student, w_student, teacher, w_teacher, mask, student_bias=None, teacher_bias=None, reduction="none", **shaping
):
    q = plain_logits(student, w_student, student_bias, **shaping).log_softmax(-1).clamp(min=-1e4)
    p = plain_logits(teacher, w_teacher, teacher_bias, **shaping).log_softmax(-1).clamp(min=-1e4)
    losses = (p.exp() * (p - q)).sum(-1) * mask
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / mask.sum()}[reduction]


@ways(*WAYS)
def test_the_divergence_and_its_gradients_match_pytorch_over_uneven_chunks(frozen, reduction):
    tensors = draw() | {"student_bias": torch.randn(131), "teacher_bias": torch.randn(131)}
    options = {"reduction": reduction, "temperature": 2.0, "soft_cap": 6.0}
    found = results(partial(linear_kl, chunk_rows=8, **options), tensors, frozen=frozen)
    assert_same(found, results(partial(plain, **options), tensors, torch.float64, frozen))


def assert_accurate(tensors, frozen, reduction, chunk_rows, autocast=False):
    cast = torch.autocast(tensors["mask"].device.type, torch.bfloat16, enabled=autocast)
    ours, theirs = (
        partial(f, reduction=reduction, temperature=0.8) for f in (partial(linear_kl, chunk_rows=chunk_rows), plain)
    )
    found = [results(cast(function), tensors, frozen=frozen) for function in (ours, theirs)]
    found.append(results(theirs, tensors, torch.float64, frozen))
    if reduction != "none":  # one number's error is a matter of luck
        losses = [some.pop("output 0") for some in found]
        assert error(losses[0], losses[2]) < 3e-3
    assert_as_accurate(*found)


@ways("rows", "mean", "reverse frozen head")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "autocast"])
def test_errors_in_16_bits_are_no_larger_than_pytorchs(dtype, frozen, reduction):
    assert_accurate(draw((128,), classes=100, dtype=dtype), frozen, reduction, 64, autocast=dtype == torch.float32)


@pytest.mark.gpu
@ways("rows", "mean")
def test_errors_over_many_ragged_tiles_are_no_larger_than_pytorchs(frozen, reduction):
    assert_accurate(draw((1000,), (264, 264), 3001, torch.bfloat16, "cuda"), frozen, reduction, 384)


@ways("both heads", "mean", "frozen head")
def test_an_equal_copy_gives_exactly_zero_and_so_do_its_gradients(frozen, reduction, device):
    rows, width, classes, chunk_rows = (1000, 264, 3001, 384) if device == "cuda" else (20, 24, 131, 8)
    tensors = draw((rows,), (width, width), classes, torch.bfloat16, device)
    tensors |= {"teacher": tensors["student"].clone(), "w_teacher": tensors["w_student"].clone()}
    function = partial(linear_kl, temperature=0.8, reduction=reduction, chunk_rows=chunk_rows)
    assert not any(value.any() for value in results(function, tensors, frozen=frozen).values())


@ways("rows", "frozen head")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-2), (torch.bfloat16, 5e-2)], ids=["fp32", "bf16"])
def test_a_small_divergence_keeps_its_precision(dtype, tolerance, frozen, reduction):
    """It is about 1e-8, where PyTorch's error is 1e-7 in fp32."""
    tensors = draw((16,), (24, 24), dtype=dtype) | {"teacher_bias": 2e-4 * torch.randn(131, dtype=dtype)}
    tensors |= {"teacher": tensors["student"], "w_teacher": tensors["w_student"]}
    exact = results(plain, tensors, torch.float64, frozen)
    assert exact["output 0"].max() < 1e-7
    assert_same(results(linear_kl, tensors, frozen=frozen), exact, tolerance)


@ways("both heads", "mean", "reverse frozen head")
def test_classes_that_the_teacher_or_both_rule_out_add_nothing(frozen, reduction):
    classes, zeros = torch.arange(300), torch.zeros(300)
    biases = {
        "student_bias": zeros.where(classes >= 130, -math.inf),
        "teacher_bias": zeros.where(classes >= 260, -math.inf),
    }
    tensors = draw((6,), classes=300) | biases
    found = results(partial(linear_kl, reduction=reduction), tensors, frozen=frozen)
    assert_same(found, results(partial(plain, reduction=reduction), tensors, torch.float64, frozen))


@ways("rows", "frozen head")
def test_heads_that_are_far_apart_do_not_overflow(frozen, reduction):
    tensors, options = draw((8,)), {"temperature": 0.05}
    found = results(partial(linear_kl, **options), tensors, frozen=frozen)
    assert found["output 0"].max() > 100
    assert_same(found, results(partial(plain, **options), tensors, torch.float64, frozen), 1e-4)


@pytest.mark.parametrize(("way", "products"), [("rows", 6), ("mean", 4), ("frozen head", 3)])
def test_logits_are_computed_again_only_for_a_trained_head_with_no_reduction(way, products, multiplied):
    (frozen, reduction), tensors = WAYS[way], draw((128,), (64, 64), 128) | {"mask": torch.ones(128, dtype=torch.int64)}
    results(partial(linear_kl, reduction=reduction), tensors, frozen=frozen)
    assert sum(multiplied) == products * 128 * 64 * 128


@ways("both heads", "mean", "frozen head")
def test_it_compiles_whole_with_dynamic_sizes_and_a_shared_head(frozen, reduction):
    def shared(function, student, w_student, teacher, mask):
        w_teacher = w_student.detach() if frozen == TEACHER else w_student
        return function(student, w_student, teacher, w_teacher, mask=mask, reduction=reduction)

    torch.compiler.reset()
    tensors = draw(widths=(24, 24))
    del tensors["w_teacher"]
    compiled = torch.compile(partial(shared, linear_kl), fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(results(compiled, tensors, frozen=frozen), results(partial(shared, plain), tensors, frozen=frozen))


def test_the_entropies_come_from_the_same_pass():
    *operands, _ = draw((5,)).values()
    found = kl_statistics(*operands, None, None, None, Options(-100), ("teacher_entropy", "student_entropy"))
    for name, (x, weight) in (("student_entropy", operands[:2]), ("teacher_entropy", operands[2:])):
        torch.testing.assert_close(found[name], torch.distributions.Categorical(logits=x @ weight.T).entropy())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w_teacher": torch.zeros(130, 40)}, r"only their widths may differ.*\[130, 40\]"),
        ({"teacher": torch.zeros(21, 40)}, r"only their widths may differ.*\[21, 40\]"),
        ({"mask": torch.ones(3, 7)}, "the mask is bools or integers"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, r"of \[3, 7\]"),
        ({"teacher_bias": torch.zeros(1)}, "131 classes"),
        ({"temperature": -1.0}, "must be a positive number"),
        ({"reduction": "batchmean"}, "no reduction 'batchmean'"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(InputError, match=message):
        linear_kl(**draw() | change)
