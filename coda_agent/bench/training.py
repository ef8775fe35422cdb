"""`bench training`: a Llama's step on our kernels, under torch.compile, and on Liger's if it is installed."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama import modeling_llama

from coda_agent import nn
from coda_agent.agent.optimize.subject import sharing_parameters
from coda_agent.bench.check import Wrong
from coda_agent.bench.figures import Row, Tables, fill_caches
from coda_agent.bench.lending import lend_while_compiling
from coda_agent.compiler.runtime.lock import DeviceLock
from coda_agent.compiler.runtime.timer import race
from coda_agent.evaluator.machine import Machine

# The sizes of Llama 3.2 1B.
LLAMA: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
LAYERS, SEQUENCES, LENGTH = 16, 8, 2048
BURST = 0.5
# Rounding to bf16 moves a gradient by a few percent of its norm, and a mistake by most of it.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.2

Loss = Callable[[Tensor], Tensor]


def measure(machine: Machine) -> Tables:
    names = [name for name in _CONTENDERS if name != "liger" or find_spec("liger_kernel")]
    fill_caches([partial(_compile, name, machine.device) for name in names])
    with machine.lock.exclusive():
        model, tokens = _llama(LAYERS, machine.device)
        losses = {name: partial(_CONTENDERS[name](sharing_parameters(model)), tokens) for name in names}
        differences = _checked(model, losses)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
        steps = {name: partial(_step, loss, optimizer) for name, loss in losses.items()}
        assert machine.clock
        timings = race(steps, machine.clock, BURST, ungraphed=steps)
        rows: list[Row] = [
            {
                "contender": name,
                "ms": timing.us / 1e3,
                "spread, %": 100 * timing.spread,
                "time over ours": timing.us / timings["ours"].us,
                "peak GiB": _peak_gib(steps[name]),
                "gradients' difference, %": 100 * differences[name],
            }
            for name, timing in timings.items()
        ]
    return {f"A training step of {model.num_parameters():,} parameters, on {SEQUENCES} x {LENGTH} tokens": rows}


def _llama(layers: int, device: torch.device) -> tuple[Any, Tensor]:
    config = LlamaConfig(**LLAMA, num_hidden_layers=layers, tie_word_embeddings=True, use_cache=False)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        return model, torch.randint(config.vocab_size, (SEQUENCES, LENGTH))


def _compile(name: str, device: torch.device) -> None:
    lock = DeviceLock.of(device)
    with lock.exclusive():
        model, tokens = _llama(1, device)  # one layer has every kernel
    if name != "ours":
        lend_while_compiling(lock)
    # Our tuner takes the lock itself. Only this thread can lend it, so the backward pass must compile here too.
    with lock.lent() if name == "ours" else lock.exclusive(), torch.autograd.set_multithreading_enabled(False):
        _CONTENDERS[name](model)(tokens).backward()


def _checked(model: Any, losses: Mapping[str, Callable[[], Tensor]]) -> dict[str, float]:
    """For each contender, how far its furthest gradient lies from torch.compile's, as a share of that one's norm."""

    def results(name: str) -> list[Tensor]:
        model.zero_grad()
        (loss := losses[name]()).backward()
        return [loss.detach(), *(parameter.grad for parameter in model.parameters())]

    expected, differences = results("compile"), {}
    for name in losses:
        pairs = zip(results(name), expected, strict=True)
        errors = torch.stack([(got.float() - right).norm() / right.float().norm() for got, right in pairs])
        loss, differences[name] = errors[0].item(), errors[1:].max().item()
        if not (loss <= LOSS_TOLERANCE and differences[name] <= GRADIENT_TOLERANCE):
            raise Wrong(
                f"{name} differs from torch.compile: its loss by {loss:.1%}, a gradient by {differences[name]:.1%}"
            )
    model.zero_grad()
    return differences


def _step(loss: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> None:
    loss().backward()
    optimizer.step()
    optimizer.zero_grad()


def _peak_gib(step: Callable[[], None]) -> float:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated() / 2**30


def _ours(model: Any) -> Loss:
    warnings.filterwarnings("error", ".*unfused")  # or PyTorch's own layers would be timed as ours
    nn.fuse(model)
    return lambda tokens: model(tokens, labels=tokens).loss


def _compiled(model: Any) -> Loss:
    """Compiled in regions. Traced whole, the model would build a mask, and so lose the fast attention kernels."""

    @torch.compile(dynamic=False, fullgraph=True)
    def through(layer: Any, hidden: Tensor, tables: tuple[Tensor, Tensor]) -> Tensor:
        return layer(hidden, position_embeddings=tables)

    @torch.compile(dynamic=False, fullgraph=True)
    def head(hidden: Tensor, tokens: Tensor) -> Tensor:
        return model.loss_function(model.lm_head(model.model.norm(hidden)), tokens, model.config.vocab_size)

    def loss(tokens: Tensor) -> Tensor:
        hidden = model.model.embed_tokens(tokens)
        tables = model.model.rotary_emb(hidden, torch.arange(tokens.shape[1], device=tokens.device)[None])
        for layer in model.model.layers:
            hidden = through(layer, hidden, tables)
        return head(hidden, tokens)

    return loss


def _liger(model: Any) -> Loss:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    with llama_restored():
        apply_liger_kernel_to_llama(model=model)
        rope = modeling_llama.apply_rotary_pos_emb

    def loss(tokens: Tensor) -> Tensor:
        with llama_restored():
            modeling_llama.apply_rotary_pos_emb = rope
            return model(tokens, labels=tokens).loss

    return loss


@contextmanager
def llama_restored() -> Iterator[None]:
    """Liger patches the module of transformers that the other contenders use too."""
    before = dict(vars(modeling_llama))
    try:
        yield
    finally:
        vars(modeling_llama).update(before)


_CONTENDERS = {"ours": _ours, "compile": _compiled, "liger": _liger}
