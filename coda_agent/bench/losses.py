"""`bench losses`: the chunked losses, forward and backward, beside torch.compile and Liger if it is installed."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_agent import nn
from coda_agent.agent.optimize.timing import peak_mib
from coda_agent.bench.check import Wrong
from coda_agent.bench.figures import Row, Tables, fill_caches
from coda_agent.bench.lending import lend_while_compiling
from coda_agent.compiler.runtime.lock import DeviceLock
from coda_agent.compiler.runtime.timer import race
from coda_agent.evaluator.machine import Machine

TOKENS, WIDTH, CLASSES = 8192, 2048, 151936
MASKED = (0.0, 0.5)
BURST, REFERENCE_ROWS = 0.15, 512
OUR_ERROR = 1.5  # times torch.compile's
# A rival may sum the weight's gradient in bf16, which moves it by a few percent. A mistake moves it by far more.
LOSS_TOLERANCE, GRADIENT_TOLERANCE = 0.01, 0.2

# Each takes x, the weight, the tokens, and then its loss's own tensors. It gives the loss, and any statistic to log.
Contender = Callable[..., Tensor | tuple[Tensor, Tensor]]
Step = Callable[[], Sequence[Tensor]]


@dataclass(frozen=True)
class Case:
    loss: str
    trained: bool
    masked: float

    def __str__(self) -> str:
        return f"{self.loss}, {'trained' if self.trained else 'frozen'} head, {self.masked:.0%} masked"


def measure(machine: Machine, losses: Sequence[str]) -> Tables:
    cases = [Case(*settings) for settings in itertools.product(losses, (True, False), MASKED)]
    fill_caches([partial(_compile, case, machine.device) for case in cases])
    with machine.lock.exclusive():
        figures = {case: _measure(case, _steps(case, machine.device), machine) for case in cases}
    title = f"Forward and backward, at {TOKENS:,} tokens, a width of {WIDTH:,} and {CLASSES:,} classes"
    return {title: [_summary(case, rows) for case, rows in figures.items()]} | {
        str(case): rows for case, rows in figures.items()
    }


def _compile(case: Case, device: torch.device) -> None:
    lend_while_compiling(lock := DeviceLock.of(device))
    # Only this thread can lend the lock, so the backward pass must compile here too.
    with lock.exclusive(), torch.autograd.set_multithreading_enabled(False):
        for name, step in _steps(case, device).items():
            with lock.lent() if name.startswith("ours") else lock.exclusive():  # our tuner takes the lock itself
                step()


def _measure(case: Case, steps: Mapping[str, Step], machine: Machine) -> list[Row]:
    errors = _checked(case, steps, machine.device)
    assert machine.clock
    timings = race(steps, machine.clock, BURST, ungraphed=steps)
    return [
        {
            "contender": name,
            "ms": timing.us / 1e3,
            "spread, %": 100 * timing.spread,
            "peak MiB": peak_mib(steps[name]),
            "gradients' error over compile's": errors[name],
        }
        for name, timing in timings.items()
    ]


def _summary(case: Case, rows: Sequence[Mapping[str, Any]]) -> Row:
    ours, rivals = rows[0], [row for row in rows if not row["contender"].startswith("ours")]
    fastest, smallest = min(rivals, key=itemgetter("ms")), min(rivals, key=itemgetter("peak MiB"))
    return {
        "case": str(case),
        "ms": ours["ms"],
        "fastest rival": fastest["contender"],
        "its time over ours": fastest["ms"] / ours["ms"],
        "peak MiB": ours["peak MiB"],
        "smallest rival": smallest["contender"],
        "its MiB": smallest["peak MiB"],
    }


def _inputs(case: Case, device: torch.device) -> list[Tensor]:
    """The logits' spread is 3, about a trained model's."""
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device)

    def head() -> list[Tensor]:
        return [normal(TOKENS, WIDTH).bfloat16(), normal(CLASSES, WIDTH).mul_(3 / WIDTH**0.5).bfloat16()]

    tokens = torch.randint(CLASSES, (TOKENS,), generator=generator, device=device)
    tokens[torch.randperm(TOKENS, generator=generator, device=device)[: round(case.masked * TOKENS)]] = -100
    x, weight = head()
    own = head() if case.loss == "kl" else [normal(TOKENS).exp()] if case.loss == "log_probs" else []
    return [x.requires_grad_(), weight.requires_grad_(case.trained), tokens, *own]


def _rows_of(inputs: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    """The weights stay whole."""
    return [tensor if at in (1, 4) else tensor[rows] for at, tensor in enumerate(inputs)]


def _steps(case: Case, device: torch.device) -> dict[str, Step]:
    """A rival gets only the rows that count. Finding those waits for the GPU, but saves it the others' products."""
    inputs = _inputs(case, device)

    def step(contender: Contender, drops_rows: bool) -> Sequence[Tensor]:
        found = contender(*(_rows_of(inputs, (inputs[2] != -100).nonzero()[:, 0]) if drops_rows else inputs))
        loss = found[0] if isinstance(found, tuple) else found
        return loss.detach(), *torch.autograd.grad(loss, inputs[: 1 + case.trained])

    ours, plain = LOSSES[case.loss]
    rivals = {name: torch.compile(formula, dynamic=False, fullgraph=True) for name, formula in plain.items()}
    rivals |= _liger(case.loss) if find_spec("liger_kernel") else {}
    return {name: partial(step, each, name in rivals and case.masked > 0) for name, each in (ours | rivals).items()}


def _checked(case: Case, steps: Mapping[str, Step], device: torch.device) -> dict[str, float]:
    """For each contender, the largest ratio of a gradient's error to torch.compile's."""
    exact = _in_fp64(case, device)
    errors = {
        name: torch.stack([(got - right).norm() / right.norm() for got, right in zip(step(), exact, strict=True)])
        for name, step in steps.items()
    }
    ratios = {name: (some / errors["compile"])[1:].max().item() for name, some in errors.items()}
    for name, some in errors.items():
        loss, gradient = some[0].item(), some[1:].max().item()
        close = ratios[name] <= OUR_ERROR or not name.startswith("ours")
        if not (loss <= LOSS_TOLERANCE and gradient <= GRADIENT_TOLERANCE and close):
            found = f"its loss by {loss:.1%}, a gradient by {gradient:.1%} or {ratios[name]:.2f} times torch.compile's"
            raise Wrong(f"{name} differs from fp64 at {case}: {found}")
    return ratios


def _in_fp64(case: Case, device: torch.device) -> list[Tensor]:
    """Each loss is a mean over rows, so it is summed a few rows at a time."""
    inputs = _inputs(case, device)
    inputs = [t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t for t in inputs]
    kept, total = (inputs[2] != -100).nonzero()[:, 0], inputs[0].new_zeros(())
    for rows in kept.split(REFERENCE_ROWS):
        found = LOSSES[case.loss][1]["compile"](*_rows_of(inputs, rows))
        (part := (found[0] if isinstance(found, tuple) else found) * len(rows) / len(kept)).backward()
        total += part.detach()
    return [total, *(tensor.grad for tensor in inputs if tensor.grad is not None)]


def _logits(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight).to(torch.promote_types(x.dtype, torch.float32))


def _cross_entropy(x: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(_logits(x, weight), tokens)


def _policy_loss(log_probs: Tensor, entropy: Tensor, tokens: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """As in RL, each token has a weight of its own, and the entropy is only logged."""
    return -(log_probs * advantages).sum() / (tokens != -100).sum(), entropy.detach()


def _log_probs(x: Tensor, weight: Tensor, tokens: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = _logits(x, weight).log_softmax(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    return _policy_loss(log_probs.gather(-1, tokens[:, None])[:, 0], entropy, tokens, advantages)


def _log_probs_by_lse(x: Tensor, weight: Tensor, tokens: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    """All its steps are reductions along rows, so that Inductor need write out no whole `log_softmax`."""
    logits = _logits(x, weight)
    lse = logits.logsumexp(-1)
    entropy = lse - ((logits - lse[:, None]).exp() * logits).sum(-1)
    picked = torch.where(torch.arange(len(weight), device=x.device) == tokens[:, None], logits, 0.0).sum(-1)
    return _policy_loss(picked - lse, entropy, tokens, advantages)


def _our_log_probs(x: Tensor, weight: Tensor, tokens: Tensor, advantages: Tensor) -> tuple[Tensor, Tensor]:
    return _policy_loss(*nn.linear_log_probs(x, weight, tokens), tokens, advantages)


def _kl(x: Tensor, weight: Tensor, tokens: Tensor, teacher: Tensor, w_teacher: Tensor) -> Tensor:
    q, p = _logits(x, weight).log_softmax(-1), _logits(teacher, w_teacher).log_softmax(-1)
    return F.kl_div(q, p, reduction="batchmean", log_target=True)


def _our_kl(x: Tensor, weight: Tensor, tokens: Tensor, teacher: Tensor, w_teacher: Tensor) -> Tensor:
    return nn.linear_kl(x, weight, teacher, w_teacher, mask=tokens != -100, reduction="mean")


def _our_kl_by_row(x: Tensor, weight: Tensor, tokens: Tensor, teacher: Tensor, w_teacher: Tensor) -> Tensor:
    return nn.linear_kl(x, weight, teacher, w_teacher, mask=(kept := tokens != -100)).sum() / kept.sum()


def _liger(loss: str) -> dict[str, Contender]:
    """Its defaults, which need the least memory, and its faster settings."""
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
    from liger_kernel.ops import fused_linear_cross_entropy, fused_linear_jsd, fused_linear_scaled_cross_entropy

    def cross_entropy(budget: int, x: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
        defaults = None, None, -100, 0.0, 0.0, "mean", None, False, None, False, False, False, None, None
        function = fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction
        return function.apply(x, weight, tokens, *defaults, budget)[0]

    def log_probs(
        in_cute: bool, x: Tensor, weight: Tensor, tokens: Tensor, advantages: Tensor
    ) -> tuple[Tensor, Tensor]:
        module, given = fused_linear_scaled_cross_entropy, (x, weight, tokens, 1.0, -100)
        if in_cute:
            losses, entropy = module.LigerFusedLinearScaledCrossEntropyFunction.apply(*given, return_entropy=True)
        else:
            losses, entropy = module._FusedLinearPPOFallbackFunction.apply(*given, True)
        return _policy_loss(-losses, entropy, tokens, advantages)

    def kl(x: Tensor, weight: Tensor, tokens: Tensor, *teacher: Tensor) -> Tensor:
        function = fused_linear_jsd.LigerFusedLinearJSDFunction
        return function.apply(x, weight, *teacher, None, 0.0, -100, 1.0, None, None, None)

    chunked = LigerFusedLinearJSDLoss(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=0.0, chunk_size=2048)
    contenders: dict[str, dict[str, Contender]] = {
        "cross_entropy": {"liger": partial(cross_entropy, 1), "liger, large chunks": partial(cross_entropy, 32)},
        "log_probs": {"liger, in PyTorch": partial(log_probs, False)}
        | ({"liger": partial(log_probs, True)} if find_spec("cutlass") else {}),
        "kl": {"liger": kl, "liger, compiled": lambda x, w, tokens, *teacher: chunked(x, w, *teacher, tokens)},
    }
    return contenders[loss]


# For each loss: our ways to compute it, and PyTorch's.
LOSSES: dict[str, tuple[dict[str, Contender], dict[str, Contender]]] = {
    "cross_entropy": ({"ours": nn.linear_cross_entropy}, {"compile": _cross_entropy}),
    "log_probs": ({"ours": _our_log_probs}, {"compile": _log_probs, "compile, by logsumexp": _log_probs_by_lse}),
    "kl": ({"ours": _our_kl, "ours, by row": _our_kl_by_row}, {"compile": _kl}),
}
