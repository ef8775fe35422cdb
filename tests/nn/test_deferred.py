"""A fused model under trainers, which do not say whether they will read its logits."""

import copy
import ctypes
import pickle

import pytest
import torch
import transformers

from coda_agent import nn
from coda_agent.errors import InputError
from coda_agent.nn.deferred import Deferred
from tests.nn.comparing import assert_same
from tests.nn.models import VOCABULARY, batch, linear_flops, tiny, with_fused_copy

pytestmark = [pytest.mark.filterwarnings("error:.*unfused"), pytest.mark.usefixtures("accelerator_state", "traced")]

SETTINGS = {"per_device_train_batch_size": 2, "max_steps": 2, "learning_rate": 0.01, "use_cpu": True}
SETTINGS |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}


def curve(trainer, keys):
    return [entry[key] for entry in trainer.state.log_history[:2] for key in keys]


def test_trainer_follows_the_unfused_model_and_makes_logits_only_to_predict(tmp_path, monkeypatch):
    data = [{"input_ids": row, "labels": row, "unused": "text"} for row in batch(rows=4)["input_ids"]]
    settings = transformers.TrainingArguments(tmp_path, gradient_accumulation_steps=2, bf16=True, **SETTINGS)
    model, fused = with_fused_copy(tiny())
    plain, ours = (transformers.Trainer(each, settings, train_dataset=data) for each in (model, fused))
    plain.train()
    with monkeypatch.context() as patches:
        patches.delattr(Deferred, "_value")
        ours.train()
        loss = ours.evaluate(data)["eval_loss"]
    assert curve(ours, ("loss", "grad_norm")) == pytest.approx(curve(plain, ("loss", "grad_norm")), rel=0.02)

    got, want = ours.predict(data), plain.predict(data)
    assert loss == pytest.approx(want.metrics["test_loss"], rel=0.02)
    assert got.predictions == pytest.approx(want.predictions, abs=0.2)
    assert linear_flops(nn.unfuse(fused).train()) == linear_flops(model)


def test_deferred_logits_have_their_gradients_and_the_weights_of_their_own_call():
    inputs, found = batch() | {"num_items_in_batch": 16}, []
    model = tiny()
    model.lm_head = torch.nn.Linear(32, VOCABULARY)
    for each in with_fused_copy(model):
        read, unread = each(**inputs), each(**inputs)
        (read.loss + read.logits.double().clone().div_(2).square().mean()).backward()
        each.lm_head.weight.data.zero_()
        found.append(
            {name: p.grad for name, p in each.named_parameters()} | {"logits": torch.tensor(unread.logits.tolist())}
        )
    assert_same(found[1], found[0])


def from_address(logits):
    """As a kernel of another library reads them."""
    assert logits.data_ptr()
    memory = (ctypes.c_float * logits.numel()).from_address(logits.data_ptr())
    return torch.tensor(list(memory)).view(logits.shape)


@pytest.mark.parametrize(
    "read", [from_address, torch.from_dlpack, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_deferred_logits_have_memory_for_whatever_reads_it(read):
    inputs = batch() | {"num_items_in_batch": 16}
    with torch.no_grad():
        want, got = (read(each(**inputs).logits) for each in with_fused_copy(tiny()))
    assert_same({"logits": got}, {"logits": want})


def test_nothing_may_wait_for_a_gradient_that_the_chunked_loss_bypasses():
    logits = nn.fuse(tiny())(**batch(), num_items_in_batch=16).logits
    for watch in (logits.retain_grad, lambda: logits.register_hook(torch.neg)):
        with pytest.raises(InputError, match="loss=False"):
            watch()
    torch.autograd.graph.register_multi_grad_hook([logits], print)
