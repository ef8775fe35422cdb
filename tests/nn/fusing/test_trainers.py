"""Real steps of TRL's trainers, fused and unfused."""

import contextlib
import copy
import functools

import pytest
import torch
import transformers

from coda_agent import nn
from coda_agent.errors import InputError
from coda_agent.nn import standins
from coda_agent.nn.fusing import trl_losses
from tests.nn.comparing import assert_same, error
from tests.nn.models import VOCABULARY, batch, linear_flops, tiny

trl, peft, datasets, tokenizers = map(pytest.importorskip, ("trl", "peft", "datasets", "tokenizers"))

pytestmark = [pytest.mark.filterwarnings("error:.*unfused"), pytest.mark.usefixtures("accelerator_state", "traced")]

SETTINGS = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2, "use_cpu": True}
SETTINGS |= {"optim": "sgd", "learning_rate": 0.1, "bf16": False, "gradient_checkpointing": False}
SETTINGS |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
GENERATING = {"max_completion_length": 4, "temperature": 0.7}
TIMES = ("time", "second", "flos", "mfu")


def words(count, start):
    return "".join(f" <{2 + (start + 7 * at) % (VOCABULARY - 2)}>" for at in range(count))


def examples(*columns):
    return [{name: words(2 + (row + at) % 4, 5 * row + at) for at, name in enumerate(columns)} for row in range(4)]


def reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def trainer_of(kind, folder, model=None, lora=False, **settings):
    """Each call with the same arguments gives a trainer in the same state."""
    torch.manual_seed(0)
    (model or tiny)().save_pretrained(folder / "model")
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{x}>": x for x in range(VOCABULARY)}, "<0>"))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="<1>", pad_token="<0>")
    given, columns = {"processing_class": tokenizer}, {"SFT": ["completion"], "DPO": ["chosen", "rejected"]}
    if lora:
        given["peft_config"] = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    if kind == "GRPO":
        given["reward_funcs"], settings = reward, GENERATING | {"num_generations": 2, "beta": 0.1} | settings
    if kind == "Distillation":
        given["teacher_model"], settings = settings.pop("teacher", tiny)(), GENERATING | settings
    data = datasets.Dataset.from_list(examples("prompt", *columns.get(kind, [])))
    config = getattr(trl, f"{kind}Config")(folder, **SETTINGS | settings)
    return getattr(trl, f"{kind}Trainer")(
        str(folder / "model"), args=config, train_dataset=data, eval_dataset=data.select([0, 1]), **given
    )


def with_own_layers(trainer):
    """Tracing them would take most of a test's time."""
    for model in nn.fusing.trainers.models(trainer):
        nn.unfuse(model.base_model)
    return trainer


def run(trainer):
    """Everything that training and then evaluating logs, and how far each weight has moved."""
    before = {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}
    trainer.train()
    trainer.evaluate()
    logs = [(f"{at} {key}", x) for at, entry in enumerate(trainer.state.log_history) for key, x in entry.items()]
    moves = {name: p.detach() - before[name] for name, p in trainer.model.named_parameters() if p.requires_grad}
    return {key: x for key, x in logs if not any(word in key for word in TIMES)}, moves


@contextlib.contextmanager
def only_our_losses(trainer):
    """TRL's own kernels fail, and a head may make no logits but the next token's, for generation."""

    def one_row(head, args):
        assert args[0].shape[1] == 1

    models = nn.fusing.trainers.models(trainer)
    hooks = [model.get_output_embeddings().register_forward_pre_hook(one_row) for model in models]
    with pytest.MonkeyPatch.context() as patches:
        patches.delattr("trl.kernels.chunked_logprob._forward_tile")
        patches.delattr("trl.kernels.chunked_divergence._project")
        yield
    for hook in hooks:
        hook.remove()


CAPPED = functools.partial(tiny, "Gemma2", final_logit_softcapping=2.0, attn_logit_softcapping=None)
SCALED = functools.partial(tiny, "Granite", logits_scaling=2.0)
CASES = {
    "SFT": {"gradient_checkpointing": True},
    "SFT with LoRA, packing and DFT": {"lora": True, "packing": True, "max_length": 16, "loss_type": "dft"},
    "DPO with a cap and WPO's weights": {"model": CAPPED, "use_weighting": True, "loss_type": ["sigmoid", "sft"]},
    "DPO with LoRA": {"lora": True},
    "GRPO with a scale": {"model": SCALED, "entropy_coef": 0.1, "top_entropy_quantile": 0.6},
    "GRPO with LoRA": {"lora": True, "num_iterations": 2},
    "Distillation by the reverse KL": {"teacher": functools.partial(tiny, hidden_size=48)},
    "Distillation by the forward KL": {"beta": 0.0, "model": SCALED},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_fused_trainer_logs_and_learns_what_an_unfused_one_does(case, tmp_path):
    build = functools.partial(trainer_of, case.split()[0], tmp_path, **CASES[case])
    want_logs, want_moves = run(build())
    trainer = nn.fuse(build())
    with only_our_losses(trainer if "LoRA" in case else with_own_layers(trainer)):
        logs, moves = run(trainer)
    assert {"1 loss", "1 grad_norm", "1 entropy", "3 eval_loss"} <= logs.keys()
    assert logs == pytest.approx(want_logs, rel=1e-3, abs=1e-5)
    assert all(move.any() for move in moves.values())
    assert_same(moves, want_moves, tolerance=2e-3)


def test_a_model_that_was_fused_before_its_trainer_was_built_trains_alike(tmp_path):
    found = []
    for prepare in (lambda model: model, nn.fuse):
        first = trainer_of("SFT", tmp_path, max_steps=1)
        model = prepare(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"))
        found.append(run(trl.SFTTrainer(model, first.args, None, *[first.train_dataset] * 2, first.processing_class)))
    assert found[1][0] == pytest.approx(found[0][0], rel=1e-3, abs=1e-5)
    assert_same(found[1][1], found[0][1], tolerance=2e-3)


@pytest.fixture
def scored(monkeypatch):
    """How many rows that are not masked each call of our loss was given."""

    def counted(x, weight, tokens, *rest, own=trl_losses.token_statistics):
        counts.append((tokens != -100).sum().item())
        return own(x, weight, tokens, *rest)

    counts = []
    monkeypatch.setattr(trl_losses, "token_statistics", counted)
    return counts


def step(trainer):
    inputs = trainer.data_collator([trainer.train_dataset[0], trainer.train_dataset[1]])
    return trainer.compute_loss(trainer.model, inputs), inputs


def test_only_this_trainer_and_its_reference_change_until_unfuse(tmp_path, scored):
    """Under bf16, Accelerate has wrapped the reference's `forward`."""
    trainer, other = (trainer_of("DPO", tmp_path, bf16=True) for _ in range(2))
    forwards = trainer.model.forward, trainer.ref_model.forward
    assert nn.fuse(nn.fuse(trainer)) is trainer
    assert all(standins.STATE in vars(model.model.layers[0]) for model in (trainer.model, trainer.ref_model))
    step(other)
    assert not scored
    _, inputs = step(with_own_layers(trainer))
    assert scored == [inputs["completion_mask"].sum()] * 2

    for undo in (nn.unfuse, functools.partial(nn.fuse, loss=False)):
        step(with_own_layers(undo(nn.fuse(trainer))))
        assert len(scored) == 2
    assert (nn.unfuse(trainer).model.forward, trainer.ref_model.forward) == forwards


def with_trls_head(model, **settings):
    pair = model, copy.deepcopy(model)
    for each in pair:
        trl.trainer.add_fused_lm_head(each, outputs=trl.kernels.chunked_logprob.OPTIONAL_OUTPUTS, **settings)
    return model, nn.fuse(pair[1])


def outputs_and_gradients(model, inputs, call=None):
    outputs = (call or model)(**inputs, fused_lm_head=True)
    (outputs.loss + outputs.entropy.square().sum()).backward()
    return {name: x.detach() for name, x in outputs.items()} | {name: p.grad for name, p in model.named_parameters()}


def test_every_output_of_trls_head_is_the_same(scored, device):
    model = tiny(logit_scale=0.5, final_logit_softcapping=3.0, unpadded_vocab_size=60)
    model.lm_head = torch.nn.Linear(32, VOCABULARY)
    model, fused = with_trls_head(model.to(device), temperature=0.6)
    tokens = batch(device=device)["input_ids"] % 60
    labels = model(tokens).logits[..., :60].argmax(-1)
    labels[0], labels[:, :2] = tokens[0], -100
    inputs = {"input_ids": tokens, "shift_labels": labels}
    want = outputs_and_gradients(model, inputs)
    assert 7 <= want["is_top1"].sum() < 14
    assert_same(outputs_and_gradients(fused, inputs), want, tolerance=1e-4)
    assert scored == [14, 14]


def test_a_batch_with_no_labels_has_no_loss_and_gradients_of_zero():
    _, fused = with_trls_head(tiny())
    found = outputs_and_gradients(fused, batch() | {"labels": torch.full((2, 9), -100)})
    assert "lm_head.weight" in found and not any(x.any() for x in found.values())


def test_what_we_do_not_compute_is_left_to_trl_with_a_warning(scored):
    (model, fused), inputs = with_trls_head(tiny()), batch()
    inputs["support_ids"] = torch.stack([inputs["labels"], (inputs["labels"] + 1) % VOCABULARY], -1)
    with pytest.warns(UserWarning, match="unfused: .*`support_ids`"):
        assert_same(outputs_and_gradients(fused, inputs), outputs_and_gradients(model, inputs))
    assert not scored


def test_a_later_patch_of_trls_function_runs_with_a_warning(monkeypatch):
    class Colder(trl.kernels.ChunkedLogProbFunction):
        @staticmethod
        def forward(ctx, hidden, *rest):
            return trl.kernels.ChunkedLogProbFunction.forward(ctx, 2 * hidden, *rest)

    (model, fused), inputs = with_trls_head(tiny()), batch() | {"fused_lm_head": True}
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", Colder)
    with pytest.warns(UserWarning, match="unfused: `Colder` is not"):
        assert error(fused(**inputs).loss, model(**inputs).loss) < 1e-5


def test_another_release_of_trl_keeps_its_own_loss_with_a_warning(tmp_path, monkeypatch, scored):
    trainer = trainer_of("SFT", tmp_path)
    want, _ = step(trainer)
    monkeypatch.setattr(trl, "__version__", "1.22.0")
    with pytest.warns(UserWarning, match="the loss of SFTTrainer runs unfused: TRL is 1.22.0"):
        nn.fuse(trainer)
    assert error(step(trainer)[0], want) < 1e-5 and not scored


def test_a_jensen_shannon_divergence_is_left_to_trl_with_a_warning(tmp_path):
    trainer, tokens = trainer_of("Distillation", tmp_path, beta=0.5), batch()["input_ids"]
    inputs = {"prompt_ids": tokens, "completion_ids": tokens}
    inputs |= dict.fromkeys(("prompt_mask", "completion_mask"), torch.ones_like(tokens))
    want = trainer.compute_loss(trainer.model, inputs)
    with pytest.warns(UserWarning, match="unfused: with a `beta` of 0.5"):
        assert error(with_own_layers(nn.fuse(trainer)).compute_loss(trainer.model, inputs), want) < 1e-4
    assert torch.equal(nn.unfuse(trainer).compute_loss(trainer.model, inputs), want)


def test_a_trainer_of_transformers_has_its_model_fused_unless_it_will_build_another(tmp_path):
    settings = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    assert linear_flops(nn.fuse(transformers.Trainer(tiny().train(), settings)).model) == 0
    with pytest.raises(InputError, match="model_init"):
        nn.fuse(transformers.Trainer(args=settings, model_init=lambda: tiny()))
