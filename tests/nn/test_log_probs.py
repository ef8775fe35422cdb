import math
from functools import partial

import pytest
import torch

from coda_agent.nn import linear_log_probs
from coda_agent.nn.loss import token_statistics
from coda_agent.nn.sweeps import Options
from tests.nn.comparing import assert_as_accurate, assert_same, results
from tests.nn.test_loss import draw, peak_bytes, plain_logits

pytestmark = pytest.mark.usefixtures("untuned")
HEADS = pytest.mark.parametrize("frozen", [(), ("weight", "bias")], ids=["trained", "frozen"])


def ours(x, weight, labels, outputs=slice(None), **options):
    return linear_log_probs(x, weight, labels, **options)[outputs]


def plain(x, weight, labels, outputs=slice(None), **shaping):
    log_probs, kept = plain_logits(x, weight, **shaping).log_softmax(-1), labels != -100
    entropy = -(log_probs.exp() * log_probs.clamp(min=-1e4)).sum(-1)
    return (log_probs.gather(-1, labels.clamp(min=0)[..., None])[..., 0].where(kept, 0), entropy * kept)[outputs]


@HEADS
@pytest.mark.parametrize("outputs", [slice(None), 0, 1], ids=["both", "log_probs", "entropy"])
def test_the_outputs_and_their_gradients_match_pytorch_over_uneven_chunks(outputs, frozen):
    tensors, options = draw() | {"bias": torch.randn(131)}, {"outputs": outputs, "temperature": 0.7, "soft_cap": 6.0}
    found = results(partial(ours, chunk_rows=8, **options), tensors, frozen=frozen)
    assert_same(found, results(partial(plain, **options), tensors, torch.float64, frozen))


def assert_accurate(tensors, frozen, autocast=False, **options):
    cast = torch.autocast(tensors["x"].device.type, torch.bfloat16, enabled=autocast)
    for outputs in (0, slice(None)):
        mine, theirs = (
            partial(function, outputs=outputs, temperature=0.8) for function in (partial(ours, **options), plain)
        )
        found = [results(cast(function), tensors, frozen=frozen) for function in (mine, theirs)]
        assert_as_accurate(*found, results(theirs, tensors, torch.float64, frozen))


@HEADS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=["bf16", "fp16", "autocast"])
def test_errors_in_16_bits_are_no_larger_than_pytorchs(dtype, frozen):
    assert_accurate(draw((64,), dtype=dtype, classes=100), frozen, autocast=dtype == torch.float32, chunk_rows=32)


@pytest.mark.gpu
@HEADS
def test_errors_over_many_ragged_tiles_are_no_larger_than_pytorchs(frozen):
    assert_accurate(draw((1000,), 264, 3001, torch.bfloat16, "cuda"), frozen, chunk_rows=384)


def test_a_confident_rows_entropy_and_its_gradients_are_as_accurate_as_pytorchs_in_fp32():
    tensors = draw((96,), 64, 300)
    tensors["x"] = 2.2 * tensors["weight"][tensors["labels"].clamp(min=0)]
    mine, theirs = partial(ours, outputs=1), partial(plain, outputs=1)
    assert_as_accurate(results(mine, tensors), results(theirs, tensors), results(theirs, tensors, torch.float64))


@HEADS
def test_masked_classes_add_nothing(frozen):
    tensors = draw((6,), classes=300)
    tensors |= {"labels": 256 + torch.arange(6), "bias": torch.randn(300).where(torch.arange(300) >= 256, -math.inf)}
    assert_same(results(ours, tensors, frozen=frozen), results(plain, tensors, torch.float64, frozen))


@pytest.mark.parametrize(("temperature", "bias"), [(0.03, 0.0), (0.9, -120.0)], ids=["above", "below"])
def test_a_frozen_heads_logits_may_lie_far_from_the_tokens_own(temperature, bias, device):
    tensors, frozen = draw(device=device) | {"bias": torch.full((131,), bias, device=device)}, ("weight", "bias")
    found = results(partial(ours, outputs=0, temperature=temperature, chunk_rows=8), tensors, frozen=frozen)
    exact = results(partial(plain, outputs=0, temperature=temperature), tensors, torch.float64, frozen)
    assert_same(found, exact, 1e-4)


@HEADS
@pytest.mark.parametrize("rows", [0, 4])
def test_with_no_token_all_is_zero(rows, frozen):
    found = results(ours, draw((rows,)) | {"labels": torch.full((rows,), -100)}, frozen=frozen)
    assert found["d_x"].shape == (rows, 24) and not any(value.any() for value in found.values())


@pytest.mark.parametrize(
    ("frozen", "outputs", "products"), [((), slice(None), 4), (("weight",), 0, 2), (("weight",), slice(None), 4)]
)
def test_a_frozen_head_takes_two_products_unless_the_entropy_has_a_gradient(frozen, outputs, products, multiplied):
    tensors = draw((128,), width=64, classes=128) | {"labels": torch.arange(128)}
    results(partial(ours, outputs=outputs), tensors, frozen=frozen)
    assert sum(multiplied) == products * 128 * 64 * 128


def test_the_backward_pass_skips_rows_that_get_no_gradient(multiplied):
    x, weight, _ = draw((256,), width=64, classes=128).values()
    log_probs, _ = linear_log_probs(x.requires_grad_(), weight.requires_grad_(), torch.arange(256) // 2, chunk_rows=256)
    multiplied.clear()
    log_probs[::2].sum().backward()
    assert sum(multiplied) == 3 * 128 * 64 * 128
    assert x.grad[::2].all() and not x.grad[1::2].any()


def test_a_trained_weights_gradient_is_held_once():
    tensors = draw((8,), width=128, classes=512, dtype=torch.bfloat16)
    size = tensors["weight"].requires_grad_().nbytes
    assert peak_bytes(lambda **given: ours(**given, chunk_rows=2)[0].sum(), tensors) < 1.1 * size


def test_outputs_may_be_changed_in_place_and_differentiated_twice_over():
    x, weight, tokens = draw().values()
    log_probs, _ = linear_log_probs(x.requires_grad_(), weight, tokens)
    loss = log_probs.mul_(2).sum()
    first, second = (torch.autograd.grad(loss, x, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, torch.autograd.grad(2 * plain(x, weight, tokens)[0].sum(), x)[0])


def test_a_token_out_of_range_is_an_error():
    with pytest.raises(IndexError, match="label 131 is out of range for 131 classes"):
        ours(**draw((2,)) | {"labels": torch.tensor([0, 131])})


@HEADS
@pytest.mark.parametrize("outputs", [slice(None), 0], ids=["both", "log_probs"])
def test_it_compiles_whole_with_dynamic_sizes(outputs, frozen):
    torch.compiler.reset()
    compiled = torch.compile(partial(ours, outputs=outputs), fullgraph=True, dynamic=True, backend="aot_eager")
    tensors = draw()
    expected = results(partial(plain, outputs=outputs, temperature=1.5), tensors, frozen=frozen)
    assert_same(results(partial(compiled, temperature=1.5), tensors, frozen=frozen), expected)


@pytest.mark.gpu
@HEADS
def test_one_cuda_graph_serves_every_mask(frozen):
    x, weight, tokens = draw((1000,), 264, 3001, torch.bfloat16, "cuda").values()
    leaves = [x.requires_grad_(), *([] if frozen else [weight.requires_grad_()])]

    def step():
        log_probs, entropy = linear_log_probs(x, weight, tokens, 0.8, chunk_rows=384)
        return log_probs.detach(), entropy.detach(), *torch.autograd.grad(log_probs.sum(), leaves)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    for kept in (1.0, 0.3, 0.0):
        tokens.random_(3001).masked_fill_(torch.rand(1000, device="cuda") >= kept, -100)
        graph.replay()
        torch.testing.assert_close(captured, step(), rtol=0, atol=0)


def test_further_statistics_come_from_the_same_pass():
    x, weight, tokens = draw((5,)).values()
    x.round_()
    weight[9] = weight[3] = 4 * (x[1] + x[2])  # an exact tie, which the first class wins
    tokens[1:3] = torch.tensor([3, 9])
    found = token_statistics(x.requires_grad_(), weight, tokens, None, Options(-100), ("is_top", "mean_logit"))
    logits, kept = x.detach() @ weight.T, tokens != -100
    assert found["is_top"].tolist() == [0, 1, 0, 0, 0]
    torch.testing.assert_close(found["mean_logit"], logits.mean(1) * kept)
    assert [value.requires_grad for value in found.values()] == [True, False, False]
