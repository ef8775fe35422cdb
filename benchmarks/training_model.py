"""Whole Hugging Face models: a training step, the loss layer, errors, and a loss curve."""

import copy
import functools
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from training_common import DEVICE, GPU, Programs, Run, Sizes, errors, peak_gib, programs_of, race, release, sized
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

from coda_agent import nn
from coda_agent.compiler import Kernel
from coda_agent.nn import launching

warnings.filterwarnings("error", ".*unfused")  # or PyTorch's own layers would be timed as ours

# The sizes of Llama 3.2 1B.
LARGE = sized(Sizes(batch=8, time=2048, width=2048, ffn=8192, head=64, kv_heads=8, layers=16, vocabulary=128256))
SMALL = sized(Sizes(batch=8, time=256, width=256, ffn=704, head=64, kv_heads=2, layers=4, vocabulary=1024))
LOSS_TOKENS = [LARGE.batch * LARGE.time // part for part in (4, 2, 1)]
CURVE_STEPS = 200 if GPU else 3


def llama(s: Sizes, dtype: torch.dtype) -> Any:
    config = LlamaConfig(
        hidden_size=s.width,
        intermediate_size=s.ffn,
        num_hidden_layers=s.layers,
        num_attention_heads=s.width // s.head,
        num_key_value_heads=s.kv_heads,
        vocab_size=s.vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return LlamaForCausalLM._from_config(config, dtype=dtype).train()


def sharing_parameters(model: Any) -> Any:
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


@torch.compile(dynamic=False, fullgraph=True)
def compiled_layer(layer: Any, hidden: Tensor, tables: tuple[Tensor, Tensor]) -> Tensor:
    return layer(hidden, position_embeddings=tables)


@torch.compile(dynamic=False, fullgraph=True)
def compiled_head(model: Any, hidden: Tensor, tokens: Tensor) -> Tensor:
    return model.loss_function(model.lm_head(model.model.norm(hidden)), tokens, model.config.vocab_size)


def compiled_loss(model: Any, tokens: Tensor) -> Tensor:
    """Compiled in regions. Traced whole, the model would build a mask, and so lose the fast attention kernels."""
    hidden = model.model.embed_tokens(tokens)
    tables = model.model.rotary_emb(hidden, torch.arange(tokens.shape[1], device=tokens.device)[None])
    for layer in model.model.layers:
        hidden = compiled_layer(layer, hidden, tables)
    return compiled_head(model, hidden, tokens)


def liger_loss(model: Any) -> Callable[[Tensor], Tensor]:
    @functools.cache
    def patched_rope() -> Callable[..., Any]:
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        # Liger also patches the module, which the other contenders use.
        names = ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP")
        with mock.patch.multiple(modeling_llama, **{name: getattr(modeling_llama, name) for name in names}):
            apply_liger_kernel_to_llama(model=model)
            return modeling_llama.apply_rotary_pos_emb

    def loss(tokens: Tensor) -> Tensor:
        with mock.patch.object(modeling_llama, "apply_rotary_pos_emb", patched_rope()):
            return model(tokens, labels=tokens).loss

    return loss


@functools.cache
def step_contenders(layers: int) -> dict[str, Callable[[], Tensor]]:
    """Forward, backward and fused AdamW, all on the same bf16 parameters and optimizer state."""
    model = llama(replace(LARGE, layers=layers), torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    tokens = torch.randint(LARGE.vocabulary, (LARGE.batch, LARGE.time), device=DEVICE)
    fused = nn.fuse(sharing_parameters(model))
    losses = {
        "ours": lambda tokens: fused(tokens, labels=tokens).loss,
        "compile": functools.partial(compiled_loss, model),
    }
    if GPU:  # Liger has no CPU kernels
        losses["liger"] = liger_loss(sharing_parameters(model))

    def step(loss_of: Callable[[Tensor], Tensor]) -> Tensor:
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return {name: functools.partial(step, loss_of) for name, loss_of in losses.items()}


def step_programs() -> Programs:
    """One layer has them all. The loss layer is also run with fewer tokens."""
    runs = [step_contenders(1)["ours"], *(loss_runs(count)["ours"] for count in LOSS_TOKENS)]
    return programs_of(*runs)


def prepare_step() -> None:
    """With one layer, since the GPU's memory is shared meanwhile. The compiled code serves any number."""
    for name, run in step_contenders(1).items():
        if name != "ours":
            run()
    step_contenders.cache_clear()


def prepare_head() -> None:
    model = llama(replace(LARGE, layers=0), torch.bfloat16)
    tokens = torch.randint(LARGE.vocabulary, (LARGE.batch, LARGE.time), device=DEVICE)
    compiled_loss(model, tokens).backward()


def prepare_liger() -> None:
    if GPU:
        step_contenders(1)["liger"]()


def measure_step() -> dict[str, object]:
    runs = step_contenders(LARGE.layers)
    losses = {name: run().item() for name, run in runs.items()}
    peaks = {name: peak_gib(run) for name, run in runs.items()}
    times = race(runs, rounds=5, burst=0.5, graphed=False)
    step_contenders.cache_clear()
    return {"times": times, "peak_gib": peaks, "losses_on_successive_steps": losses}


def loss_layer(function: Callable[..., Tensor], x: Tensor, weight: Tensor, labels: Tensor) -> dict[str, Tensor]:
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return dict(zip(("d_x", "d_weight"), torch.autograd.grad(function(*leaves, labels), leaves), strict=True))


def eager_loss(x: Tensor, weight: Tensor, labels: Tensor, reduction: str = "mean") -> Tensor:
    """As Hugging Face computes it."""
    logits = x @ weight.T
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels, reduction=reduction)


def loss_inputs(tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    x = torch.randn(tokens, LARGE.width, device=DEVICE, dtype=torch.bfloat16)
    weight = torch.randn(LARGE.vocabulary, LARGE.width, device=DEVICE, dtype=torch.bfloat16) * LARGE.width**-0.5
    return x, weight, torch.randint(LARGE.vocabulary, (tokens,), device=DEVICE)


def loss_runs(tokens: int) -> dict[str, Run]:
    inputs = loss_inputs(tokens)
    return {
        name: functools.partial(loss_layer, function, *inputs)
        for name, function in (("eager", eager_loss), ("ours", nn.linear_cross_entropy))
    }


def measure_loss() -> dict[str, object]:
    peaks = {}
    for tokens in LOSS_TOKENS:
        runs = loss_runs(tokens)
        runs["ours"]()
        peaks[tokens] = {name: peak_gib(run, above_start=True) for name, run in runs.items()}
    times = race(runs, rounds=3, burst=0.2, graphed=False)
    release()
    x, weight, labels = loss_inputs(LOSS_TOKENS[1])

    def results(function: Callable[..., Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
        arguments = x.to(dtype), weight.to(dtype), labels
        return {"losses": function(*arguments, reduction="none"), **loss_layer(function, *arguments)}

    exact = results(eager_loss, torch.float64)
    rivals = {"eager": results(eager_loss, x.dtype), "ours": results(nn.linear_cross_entropy, x.dtype)}
    return {"peak_gib": peaks, "times": times, "errors": errors(exact, **rivals)}


def small_programs() -> Programs:
    """This process runs while others share the GPU, and times nothing, so its kernels are not tuned."""
    mock.patch.object(launching, "Kernel", functools.partial(Kernel, tune=False)).start()
    return programs_of(model_errors, functools.partial(train, fused=True, steps=1))


def model_errors() -> dict[str, object]:
    model = llama(SMALL, torch.bfloat16)
    tokens = torch.randint(SMALL.vocabulary, (SMALL.batch, SMALL.time), device=DEVICE)

    def results(model: Any) -> dict[str, Tensor]:
        model(tokens, labels=tokens).loss.backward()
        return {"logits": model(tokens).logits.detach(), **{name: p.grad for name, p in model.named_parameters()}}

    exact, fused = results(copy.deepcopy(model).double()), results(nn.fuse(copy.deepcopy(model)))
    return errors(exact, eager=results(model), ours=fused)


def markov_batches(steps: int) -> Tensor:
    """Each token is followed by one of four others, so the loss can fall to log 4."""
    generator = torch.Generator().manual_seed(0)
    successors = torch.randint(SMALL.vocabulary, (SMALL.vocabulary, 4), generator=generator)
    columns = [torch.randint(SMALL.vocabulary, (steps, SMALL.batch), generator=generator)]
    for choices in torch.randint(4, (SMALL.time - 1, steps, SMALL.batch), generator=generator):
        columns.append(successors[columns[-1], choices])
    return torch.stack(columns, -1).to(DEVICE)


def train(fused: bool, steps: int = CURVE_STEPS) -> list[float]:
    """fp32 weights under bf16 autocast."""
    model = nn.fuse(llama(SMALL, torch.float32)) if fused else llama(SMALL, torch.float32)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-4, fused=True), []
    for tokens in markov_batches(steps):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def measure_curve() -> dict[str, object]:
    unfused, fused = train(fused=False), train(fused=True)
    gap = max(abs(a - b) for a, b in zip(unfused, fused, strict=True))
    return {"largest_gap": gap, "unfused": unfused, "fused": fused}
