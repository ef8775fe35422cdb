"""The loss is chunked wherever the model's own code allows that, and is the model's own elsewhere."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint

from coda_agent import nn
from coda_agent.errors import InputError
from coda_agent.nn.deferred import Deferred
from tests.nn.comparing import assert_same
from tests.nn.models import VOCABULARY, assert_trains_alike, batch, tiny
from tests.nn.plain import NanoGPT

pytestmark = [pytest.mark.filterwarnings("error:.*unfused"), pytest.mark.usefixtures("traced")]


def with_fused_loss(model):
    """The layers are another file's to test, and take time to trace."""
    fused = nn.fuse(copy.deepcopy(model))
    nn.unfuse(fused.base_model)
    return model, fused


def with_loss(function):
    model = tiny()
    model.loss_function = lambda logits, labels, **_: function(logits, labels)
    return model


def mean_loss(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def bert():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **sizes))
    torch.nn.init.normal_(model.cls.predictions.bias)
    model.bert.encoder.layer[0].attention.self.key.bias.requires_grad_(False)  # whose gradient is only rounding
    return model


CHUNKED = {
    "Gemma's cap": lambda: tiny("Gemma2", final_logit_softcapping=2.0, attn_implementation="eager"),
    "Cohere's scale": lambda: tiny("Cohere", logit_scale=0.3),
    "Granite's scale": lambda: tiny("Granite", logits_scaling=3.0),
    "a bias and tied weights": bert,
    "a scale and a cap": lambda: with_loss(lambda z, labels: mean_loss(3 * (z * 0.7).tanh(), labels)),
    "smoothing": lambda: with_loss(lambda z, labels: mean_loss(z / 2, labels, label_smoothing=0.1)),
    "a shift": lambda: with_loss(lambda z, labels: mean_loss(z[..., :-1, :].contiguous(), labels[:, 1:])),
    "each row's loss": lambda: with_loss(lambda z, y: mean_loss(z[:, 2:], y[:, 2:], reduction="none").square().sum()),
}


@pytest.mark.parametrize("name", CHUNKED)
def test_the_logits_are_never_computed(name, monkeypatch):
    monkeypatch.delattr(Deferred, "_value")
    model, fused = with_fused_loss(CHUNKED[name]())
    assert_trains_alike(model, fused, batch())
    loss, logits = (outputs := fused(**batch(), use_cache=True))[:2]
    assert (loss.ndim, logits, outputs.logits) == (0, None, None)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def written_to(z, labels):
    before = z * 2
    z[:, 1:].mul_(3)
    return mean_loss(z, labels) + mean_loss(before, labels)


def after(change):
    def loss(z, labels):
        before = mean_loss(z, labels) if change is torch.Tensor.detach_ else 1
        change(z)
        return before * mean_loss(z, labels)

    return loss


OWN = {
    "a hook": after(lambda z: z.register_hook(lambda gradient: gradient * 0.1)),
    "detached in place": after(torch.Tensor.detach_),
    "other data": after(lambda z: setattr(z, "data", z.data * 0.5)),
    "weighted classes": functools.partial(mean_loss, weight=torch.linspace(0.5, 2, VOCABULARY)),
    "some classes": lambda z, labels: mean_loss(z[..., :40], labels % 40),
    "a negative scale": lambda z, labels: mean_loss(z * -1, labels),
    "two caps": lambda z, labels: mean_loss(z.tanh().tanh(), labels),
    "a second term": lambda z, labels: mean_loss(z, labels) + z.logsumexp(-1).mean(),
    "a gradient of its own": lambda z, labels: mean_loss(Reversed.apply(z), labels),
    "no gradient": lambda z, labels: mean_loss(z.detach(), labels) * mean_loss(z, labels),
    "a write": written_to,
}


@pytest.mark.parametrize("name", OWN)
def test_any_other_loss_is_the_models_own(name):
    model, fused = with_fused_loss(with_loss(OWN[name]))
    with pytest.warns(UserWarning, match="the loss of LlamaForCausalLM runs unfused"):
        assert_trains_alike(model, fused, batch())
        assert type(fused(**batch()).logits) is torch.Tensor


def test_a_hook_on_the_head_sees_the_logits_and_their_gradient():
    model, fused = with_fused_loss(tiny())
    for each in (model, fused):
        each.lm_head.register_full_backward_pre_hook(lambda module, gradients: (2 * gradients[0],))
    with pytest.warns(UserWarning, match="unfused: `lm_head` has hooks"):
        assert_trains_alike(model, fused, batch())


def test_a_patched_cross_entropy_is_applied_once(monkeypatch):
    model, fused = with_fused_loss(tiny())
    monkeypatch.setattr(F, "cross_entropy", lambda *args, own=F.cross_entropy, **kwargs: 2 * own(*args, **kwargs))
    with pytest.warns(UserWarning, match="unfused: `torch.nn.functional.cross_entropy`"):
        assert_trains_alike(model, fused, batch())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_capped_logits_are_deferred_in_evaluation_too(mode):
    model, fused = with_fused_loss(CHUNKED["Gemma's cap"]().eval())
    inputs = batch() | {"num_items_in_batch": 5}
    with mode():
        want, got = model(**inputs), fused(**inputs)
        assert not got.logits.product.read
        assert_same({"loss": got.loss, "logits": got.logits}, {"loss": want.loss, "logits": want.logits})


def test_a_plain_modules_logits_are_computed_only_if_they_are_read():
    model, tokens = NanoGPT(), batch()["input_ids"]
    fused = nn.fuse(copy.deepcopy(model))
    (logits, loss), (want_logits, want_loss) = fused(tokens, tokens), model(tokens, tokens)
    assert not logits.product.read
    assert type(fused(tokens)[0]) is torch.Tensor
    fused.lm_head.weight.data.zero_()
    assert_same({"loss": loss, "late": mean_loss(logits, tokens)}, {"loss": want_loss, "late": want_loss})
    assert_same({"logits": logits}, {"logits": want_logits})


def test_a_write_to_the_heads_input_before_the_loss_is_refused():
    def loss(z, labels):
        hidden[0].add_(1)
        return mean_loss(z, labels)

    fused, hidden = with_fused_loss(with_loss(loss))[1], []
    fused.model.norm.register_forward_hook(lambda module, args, out: hidden.append(out))
    with pytest.raises(InputError, match=r"changed in place.*loss=False"):
        fused(**batch())


class Checkpointed(NanoGPT):
    def forward(self, idx):
        hidden = self.transformer.wte(idx)
        return checkpoint(lambda x: mean_loss(self.lm_head(x), idx), hidden, use_reentrant=False)


def test_a_head_and_its_loss_may_be_checkpointed_together():
    model, tokens = Checkpointed(), batch()["input_ids"]
    fused = nn.fuse(copy.deepcopy(model))
    for each in (model, fused):
        each(tokens).backward()
    assert_same({"head": fused.lm_head.weight.grad}, {"head": model.lm_head.weight.grad})
