import math
from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from coda_agent.errors import InputError
from coda_agent.nn import linear_cross_entropy
from tests.nn.comparing import assert_as_accurate, assert_same, error, results

pytestmark = pytest.mark.usefixtures("untuned")
OPTIONS = {"soft_cap": 4, "z_loss": 0.1, "temperature": 0.7, "label_smoothing": 0.2}


def draw(rows=(3, 7), width=24, classes=131, dtype=torch.float32, device="cpu", ignore_index=-100):
    labels = torch.randint(classes, rows, device=device)
    labels.view(-1)[::5] = ignore_index
    x, weight = torch.randn(*rows, width, device=device), 3 * torch.randn(classes, width, device=device) / width**0.5
    return {"x": x.to(dtype), "weight": weight.to(dtype), "labels": labels}


def plain_logits(x, weight, bias=None, temperature=1.0, soft_cap=None):
    logits = F.linear(x, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return (soft_cap * torch.tanh(logits / soft_cap) if soft_cap else logits) / temperature


def plain(
    x, weight, labels, bias=None, ignore_index=-100, reduction="mean", z_loss=0.0, label_smoothing=0.0, **shaping
):
    logits, counted = plain_logits(x, weight, bias, **shaping), labels != ignore_index
    options = {"ignore_index": ignore_index, "reduction": "none", "label_smoothing": label_smoothing}
    losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **options)
    losses = losses.view(labels.shape) + z_loss * logits.logsumexp(-1) ** 2 * counted
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counted.sum()}[reduction]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("options", [{}, OPTIONS | {"ignore_index": 2}], ids=["plain", "options"])
def test_the_loss_and_its_gradients_match_pytorch_over_uneven_chunks(reduction, options):
    tensors = draw(ignore_index=options.get("ignore_index", -100)) | ({"bias": torch.randn(131)} if options else {})
    ours = results(partial(linear_cross_entropy, reduction=reduction, chunk_rows=8, **options), tensors)
    assert_same(ours, results(partial(plain, reduction=reduction, **options), tensors, torch.float64))


@pytest.mark.parametrize("options", [OPTIONS, OPTIONS | {"label_smoothing": 0.0}], ids=["smoothed", "not smoothed"])
def test_a_frozen_heads_loss_and_gradient_match_pytorch(options):
    tensors, frozen = draw() | {"bias": torch.randn(131)}, ("weight", "bias")
    ours = results(partial(linear_cross_entropy, chunk_rows=8, **options), tensors, frozen=frozen)
    assert_same(ours, results(partial(plain, **options), tensors, torch.float64, frozen))


def assert_accurate(tensors, chunk_rows, autocast=False, **options):
    """One number's error is a matter of luck, so the losses are compared row by row."""
    cast = torch.autocast(tensors["x"].device.type, torch.bfloat16, enabled=autocast)
    for reduction in ("mean", "none"):
        theirs = partial(plain, reduction=reduction, **options)
        ours = partial(linear_cross_entropy, reduction=reduction, chunk_rows=chunk_rows, **options)
        found = results(cast(ours), tensors), results(cast(theirs), tensors), results(theirs, tensors, torch.float64)
        if reduction == "mean":
            losses = [some.pop("output 0") for some in found]
            assert error(losses[0], losses[1]) < 1e-3
        assert_as_accurate(*found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "autocast"])
def test_errors_in_16_bits_are_no_larger_than_pytorchs(dtype):
    assert_accurate(draw((64,), dtype=dtype, classes=100), chunk_rows=32, autocast=dtype == torch.float32)


@pytest.mark.parametrize(("reduction", "scale"), [("mean", 65536), ("sum", 512)])
def test_a_loss_scale_keeps_the_gradients_of_rare_classes_in_fp16(reduction, scale, device):
    tensors = draw((128,), width=16, classes=128, device=device)
    tensors |= {"weight": tensors["weight"] / 3, "bias": -13.0 * (torch.arange(128, device=device) >= 64)}
    tensors["labels"] %= 64

    def rare_gradients(function, dtype=None):
        with torch.autocast(device, torch.float16, enabled=dtype is None):
            found = results(lambda **t: scale * function(**t, reduction=reduction), tensors, dtype)
        return {name: found[name][64:] for name in ("d_weight", "d_bias")}

    assert_as_accurate(
        rare_gradients(linear_cross_entropy), rare_gradients(plain), rare_gradients(plain, torch.float64)
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_torch_func_gives_each_samples_gradients(reduction):
    x, weight, labels = draw((2, 4)).values()

    def gradients(function):
        gradient = torch.func.grad(lambda *tensors: function(*tensors, reduction=reduction).square().sum(), (0, 1))
        return torch.func.vmap(gradient, (0, None, 0))(x, weight, labels)

    torch.testing.assert_close(gradients(linear_cross_entropy), gradients(plain), rtol=1e-4, atol=1e-4)


def test_the_default_chunks_cover_every_row():
    tensors = draw((261,), width=8, classes=16)
    assert_same(results(linear_cross_entropy, tensors), results(plain, tensors, torch.float64))


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_errors_over_many_ragged_tiles_are_no_larger_than_pytorchs(options):
    assert_accurate(draw((1000,), 264, 3001, torch.bfloat16, "cuda"), chunk_rows=384, **options)


def test_the_weights_gradient_is_summed_over_chunks_in_fp32():
    """Each chunk after the first adds 1 to 256, which bf16 would round away."""
    x = torch.tensor([[512.0]] + [[2.0]] * 4, dtype=torch.bfloat16).repeat(1, 2)
    weight = torch.zeros(2, 2, dtype=torch.bfloat16, requires_grad=True)
    linear_cross_entropy(x, weight, torch.zeros(5, dtype=torch.int64), reduction="sum", chunk_rows=1).backward()
    assert weight.grad[:, 0].tolist() == [-260, 260]


def test_a_confident_row_keeps_its_small_gradient():
    x = torch.tensor([[1.0, 1.0]], dtype=torch.bfloat16, requires_grad=True)
    weight = torch.tensor([[40.0, 0.11], [30.0, 0.0]], dtype=torch.bfloat16)  # bf16 rounds the first logit to 40
    linear_cross_entropy(x, weight, torch.tensor([0])).backward()
    assert x.grad[0, 0].item() == pytest.approx(-10 * math.exp(-10), rel=0.3)


def zero_logits(labels, device="cpu"):
    x, weight = torch.ones(4, 8, device=device), torch.zeros(5, 8, device=device)
    return {"x": x, "weight": weight, "labels": torch.tensor(labels, device=device)}


def test_ignored_labels_count_for_nothing(device):
    tensors = zero_logits([-100, 1, 2, -100], device)
    assert linear_cross_entropy(**tensors, reduction="none").tolist() == pytest.approx([0, 1.6094, 1.6094, 0], abs=1e-4)
    assert linear_cross_entropy(**tensors).item() == pytest.approx(1.6094, abs=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "kept", [[11], [0, 5, 6, 11], [1, 2, 3, 7, 9]], ids=["one", "a whole chunk", "a chunk and one"]
)
def test_ignored_rows_reach_no_gradient_even_if_they_are_nan(kept, reduction):
    tensors = draw((12,), width=8, classes=20, dtype=torch.bfloat16) | {"bias": torch.randn(20).bfloat16()}
    counted = torch.isin(torch.arange(12), torch.tensor(kept))
    tensors["labels"] = torch.arange(12).where(counted, -100)
    poisoned = tensors | {"x": tensors["x"].where(counted[:, None], math.nan)}
    ours = results(partial(linear_cross_entropy, reduction=reduction, chunk_rows=4), poisoned)
    assert_same(ours, results(partial(plain, reduction=reduction), tensors, torch.float64), tolerance=2e-2)
    assert not ours["d_x"][~counted].any()


@pytest.mark.parametrize(("reduction", "products"), [("mean", 3), ("none", 4)])
def test_only_the_rows_that_count_are_multiplied(reduction, products, multiplied):
    tensors = draw((512,), width=64, classes=128)
    tensors["labels"] = torch.arange(512).floor_divide(4).where(torch.arange(512) % 4 == 1, -100)
    results(partial(linear_cross_entropy, reduction=reduction, chunk_rows=512), tensors)
    assert sum(multiplied) == products * 128 * 64 * 128


@pytest.mark.parametrize("rows", [4, 0])
def test_with_no_label_to_count_the_mean_is_nan_and_its_gradients_are_zero(rows):
    found = results(partial(linear_cross_entropy, chunk_rows=2), draw((rows,)) | {"labels": torch.full((rows,), -100)})
    assert found["output 0"].isnan()
    assert not found["d_x"].any() and not found["d_weight"].any()


@pytest.mark.parametrize("label", [5, -1, 2**32 + 1])
def test_a_label_out_of_range_is_an_error(label, device):
    with pytest.raises(IndexError, match=f"label {label} is out of range for 5 classes"):
        linear_cross_entropy(**zero_logits([0, 1, label, 2], device))


@pytest.mark.gpu
def test_in_a_cuda_graph_a_label_out_of_range_gives_nan():
    tensors = zero_logits([0, 1, 2, 3], "cuda")
    tensors["weight"].requires_grad_()
    linear_cross_entropy(**tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = linear_cross_entropy(**tensors)
    graph.replay()
    assert loss.item() == pytest.approx(math.log(5))
    tensors["labels"][2] = 5
    graph.replay()
    assert loss.isnan()


def test_whole_tiles_of_masked_logits_give_no_nan():
    tensors = draw((2,), classes=513) | {"labels": torch.tensor([512, 512])}
    found = results(linear_cross_entropy, tensors | {"bias": F.pad(torch.full((512,), -math.inf), (0, 1))})
    assert all(value.abs().max() < 1e-6 for value in found.values())


def test_backward_twice_gives_the_same_gradients():
    tensors = draw()
    leaves = [tensors[name].requires_grad_() for name in ("x", "weight")]
    loss = 3 * linear_cross_entropy(**tensors)
    first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def largest_allocation(tensors):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        linear_cross_entropy(**tensors, chunk_rows=16).backward()
    return max(event.self_cpu_memory_usage for event in profile.events())


def test_only_a_chunk_of_logits_is_ever_allocated():
    tensors = draw((64,), width=4, classes=256)
    tensors["weight"].requires_grad_()
    assert largest_allocation(tensors) == 16 * 256 * 4


def peak_bytes(function, tensors):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        torch.autograd.grad(function(**tensors), tensors["weight"])
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def test_a_bf16_weights_gradient_is_never_held_more_than_twice():
    tensors = draw((12,), width=128, classes=256, dtype=torch.bfloat16)
    size = tensors["weight"].requires_grad_().nbytes
    assert 2 * size <= peak_bytes(partial(linear_cross_entropy, chunk_rows=4), tensors) < 2.5 * size


def test_a_frozen_weight_gets_no_accumulator():
    tensors = draw((16,), width=64, classes=256)
    tensors["x"].requires_grad_()
    assert largest_allocation(tensors) < tensors["weight"].nbytes


@pytest.mark.gpu
def test_logits_past_two_to_the_31_match_pytorch():
    tensors = draw((17000,), 64, 128256, torch.bfloat16, "cuda")
    whole, chunked = (results(partial(linear_cross_entropy, chunk_rows=rows), tensors) for rows in (17000, 4096))
    assert_same(whole, chunked, tolerance=5e-3)
    last = {name: t if name == "weight" else t[-64:] for name, t in tensors.items()}
    losses = linear_cross_entropy(**tensors, reduction="none", chunk_rows=17000)
    assert error(losses[-64:], plain(**last, reduction="none")) < 1e-3


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_compiles_whole_with_dynamic_sizes(reduction):
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    tensors, options = draw() | {"bias": torch.randn(131)}, {"reduction": reduction, "soft_cap": 9.0}
    assert_same(results(partial(compiled, **options), tensors), results(partial(plain, **options), tensors))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reduction": "average"}, "no reduction 'average'"),
        ({"labels": torch.zeros(3, dtype=torch.int64)}, r"labels \[3\]"),
        ({"labels": torch.zeros(3, 7)}, "class numbers"),
        ({"bias": torch.zeros(1)}, "131 classes"),
        ({"soft_cap": 0.0}, "must be positive"),
        ({"chunk_rows": 0}, "must be positive"),
        ({"temperature": 0.0}, "`temperature` must be a positive number"),
        ({"temperature": torch.tensor(2.0)}, "`temperature` must be a positive number, but it is a tensor"),
        ({"soft_cap": math.inf}, "positive and finite"),
        ({"chunk_rows": 4.0}, "an integer"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"weight": torch.nn.Linear(24, 131)}, "`weight` must be a tensor, but it is a Linear"),
        ({"ignore_index": None}, "`ignore_index` must be an integer"),
        ({"x": torch.zeros(3, 7, 24).double(), "weight": torch.zeros(131, 24).double()}, "these are fp64"),
        ({"weight": torch.zeros(0, 24)}, "no classes"),
        ({"weight": torch.zeros(131, 24, device="meta")}, "one device"),
        ({"x": torch.zeros(3, 7, 24, dtype=torch.bfloat16)}, "share one floating dtype"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(InputError, match=message):
        linear_cross_entropy(**draw() | change)
