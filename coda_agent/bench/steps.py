"""`bench steps`: forward and backward through two layers of an architecture, beside torch.compile."""

import copy
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel

from coda_agent import nn
from coda_agent.agent.optimize.subject import sharing_parameters
from coda_agent.agent.optimize.timing import peak_mib
from coda_agent.bench.check import Wrong
from coda_agent.bench.figures import Row, Tables, cores, share_compilers
from coda_agent.bench.first_step import each_layer_compiled
from coda_agent.bench.lending import lend_while_compiling
from coda_agent.bench.pool import Blame, Job, run_jobs
from coda_agent.bench.record import Result
from coda_agent.bench.training import llama_restored
from coda_agent.compiler.runtime.lock import DeviceLock
from coda_agent.compiler.runtime.timer import Run, race
from coda_agent.compiler.toolchain.cache import cache_dir
from coda_agent.evaluator.machine import Machine, find_machine

LAYERS, BURST = 2, 0.15
MOST_ERROR = 1.5  # times eager PyTorch's
RIVAL, OURS, LIGER, EAGER = "torch.compile", "nn.fuse", "Liger", "eager"
FLOOR = "torch.compile, with no adapters"  # it computes something else, and so is not checked
_BYTES_FOR_A_WORKER = 16 * 10**9
_SECONDS_TO_TIME = 7  # one workload


@dataclass(frozen=True)
class Workload:
    name: str
    model_type: str
    batch: tuple[int, ...]  # the shape of the tokens, or of the images
    settings: Mapping[str, Any]
    prepare: Callable[[Any], Any] | None = None  # makes the model that every contender gets
    # The first is the rival.
    contenders: tuple[str, ...] = (RIVAL, OURS, "torch.compile, whole model", "back end, whole model")

    @property
    def installed(self) -> tuple[str, ...]:
        return tuple(name for name in self.contenders if name != LIGER or find_spec("liger_kernel"))


def with_lora(model: Any) -> Any:
    """No adapter starts at zero, or half of the gradients would be zero. The first layer passes a gradient on too."""
    import peft

    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    model.enable_input_require_grads()
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def with_qlora(model: Any) -> Any:
    """NF4 with double quantization, as `BitsAndBytesConfig` would load it. All else stays in bf16."""
    from bitsandbytes.nn import Linear4bit

    for name, plain in [(name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]:
        layer = Linear4bit(
            plain.in_features, plain.out_features, plain.bias is not None, torch.bfloat16, quant_type="nf4"
        )
        layer.weight.data, layer.bias = plain.weight.data, plain.bias
        model.set_submodule(name, layer.to(plain.weight.device))
    model.is_loaded_in_4bit = True
    return with_lora(model)


def _decoder(width: int, hidden: int, queries: int, keys: int, head: int) -> dict[str, Any]:
    """The vocabulary is small, so that the embedding's gradient takes little of the step."""
    heads = {"num_attention_heads": queries, "num_key_value_heads": keys, "head_dim": head}
    return {"hidden_size": width, "intermediate_size": hidden, "vocab_size": 1024, "pad_token_id": 0} | heads


_LORA = with_lora, (RIVAL, OURS, FLOOR, LIGER)
_QLORA = with_qlora, (EAGER, OURS, RIVAL)
WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("llama-1b", "llama", (8, 2048), _decoder(2048, 8192, 32, 8, 64)),
        Workload("llama-8b", "llama", (2, 4096), _decoder(4096, 14336, 32, 8, 128)),
        Workload("qwen3-0.6b", "qwen3", (8, 2048), _decoder(1024, 3072, 16, 8, 128)),
        Workload("gemma3-1b", "gemma3_text", (8, 2048), _decoder(1152, 6912, 4, 1, 256)),
        Workload("olmo2-1b", "olmo2", (8, 2048), _decoder(2048, 8192, 16, 16, 128)),
        Workload("gpt2", "gpt2", (16, 1024), {}),
        Workload("bert-base", "bert", (32, 512), {}),
        Workload("vit-base", "vit", (128, 3, 224, 224), {}),
        Workload("lora-1b", "llama", (4, 2048), _decoder(2048, 8192, 32, 8, 64), *_LORA),
        Workload("lora-8b", "llama", (2, 2048), _decoder(4096, 14336, 32, 8, 128), *_LORA),
        Workload("qlora-1b", "llama", (4, 2048), _decoder(2048, 8192, 32, 8, 64), *_QLORA),
        Workload("qlora-8b", "llama", (2, 2048), _decoder(4096, 14336, 32, 8, 128), *_QLORA),
    )
}


class Stepped(Result):
    kernels_us: float
    peak_mib: int
    error: float | None  # of its worst output or gradient, over eager PyTorch's


def measure(names: Sequence[str], machine: Machine, out: Path, seconds: float, report: Callable[[str], None]) -> Tables:
    start, late = time.monotonic(), Result(status="failed", note="the time limit came first")
    found = {name: dict.fromkeys(WORKLOADS[name].installed, late) for name in names}
    jobs = [Job(WORKLOADS[name], WORKLOADS[name].installed) for name in found]
    room = torch.cuda.get_device_properties(machine.device).total_memory // _BYTES_FOR_A_WORKER
    workers = max(1, min(cores(), room, len(jobs)))
    share_compilers(min(cores(), 2 * cores() // workers))  # the slowest can then use the cores that others leave
    deadline = start + seconds
    cutoff = deadline - _SECONDS_TO_TIME * workers
    for workload, results in run_jobs(jobs, _in_worker, workers, out / "workers.log", deadline, cutoff):
        found[workload.name] |= results  # in the order of its contenders
        times = ", ".join(f"{name} {result.us or result.note}" for name, result in results.items())
        report(f"[{time.monotonic() - start:.0f} s] {workload.name}: {times}")
    return tabulate(found)


def tabulate(found: Mapping[str, Mapping[str, Result]]) -> Tables:
    tables: Tables = {"Steps": [], "Speed-ups": [], "Not timed": []}
    steps, summary, untimed = tables.values()
    speedups: dict[str, dict[str, float]] = {}
    for workload, results in found.items():
        first = next(iter(results))
        rival = results[first].us
        for name, result in results.items():
            row: Row = {"workload": workload, "contender": name}
            if not (isinstance(result, Stepped) and result.us):
                untimed.append(row | {"why": result.note})
                continue
            row |= {"ms": result.us / 1e3, "speed-up": rival and rival / result.us}
            row |= {"kernels' ms": result.kernels_us / 1e3, "peak MiB": result.peak_mib}
            steps.append(row | {"error over eager's": result.error})
            if rival and name != first:
                speedups.setdefault(name, {})[workload] = rival / result.us
    for name, each in speedups.items():
        mean, worst = geometric_mean(each.values()), min(each, key=each.__getitem__)
        summary.append(
            {"contender": name, "workloads": len(each), "geometric mean": mean, "worst": each[worst], "at": worst}
        )
    return {title: rows for title, rows in tables.items() if rows}


def _in_worker(job: Job[Workload], blame: Blame) -> dict[str, Result]:
    torch.compiler.reset()
    lend_while_compiling((machine := find_machine("cuda")).lock)
    return race_workload(job, blame, machine)


def race_workload(job: Job[Workload], blame: Blame, machine: Machine) -> dict[str, Result]:
    """A short step waits for the host, so no other worker may be compiling while it is timed."""
    assert machine.clock
    host = DeviceLock(cache_dir() / "locks" / "host.lock")
    with host.shared():
        steps, errors = _checked_steps(job, blame, machine)
    results = dict(job.settled)
    with host.exclusive(), machine.lock.exclusive():
        for name, timing in race(steps, machine.clock, BURST, ungraphed=steps).items():
            print(f"{time.strftime('%X')} {job.case.name}: profiling {name}", flush=True)
            costs: dict[str, Any] = {"kernels_us": _kernels_us(steps[name]), "peak_mib": peak_mib(steps[name])}
            results[name] = Stepped(status="timed", us=timing.us, spread=timing.spread, error=errors[name], **costs)
    return results


def _checked_steps(
    job: Job[Workload], blame: Blame, machine: Machine
) -> tuple[dict[str, Run], dict[str, float | None]]:
    """It has the GPU alone for the references. Whoever tunes takes the lock itself."""
    with machine.lock.exclusive():
        model, batch, upstream = _drawn(job.case, machine.device)
        wide = copy.deepcopy(model).float()
        for layer in (each for each in wide.modules() if hasattr(each, "compute_dtype")):
            layer.compute_dtype = torch.float32
        exact = _results(wide, batch.float() if batch.is_floating_point() else batch, upstream.float())
        eager = _errors(_results(model, batch, upstream), exact)
        del wide
    steps, errors = dict[str, Run](), dict[str, float | None]()
    for name in (name for name in job.contenders if name not in job.settled):
        blame(name)
        print(f"{time.strftime('%X')} {job.case.name}: compiling {name}", flush=True)  # to the workers' log
        contender = CONTENDERS[name](sharing_parameters(model))
        with torch.autograd.set_multithreading_enabled(False):  # only this thread can lend the lock
            found = _results(contender, batch, upstream)
        error = None if name == FLOOR else (_errors(found, exact) / eager).max().item()
        del found
        if error is not None and not error <= MOST_ERROR:
            raise Wrong(f"an output or a gradient has {error:.2f} times the error of eager PyTorch's")
        steps[name], errors[name] = partial(_step, contender, batch, upstream), error
    blame(None)
    return steps, errors


def _drawn(workload: Workload, device: torch.device) -> tuple[Any, Tensor, Tensor]:
    config = AutoConfig.for_model(workload.model_type, **workload.settings, num_hidden_layers=LAYERS, use_cache=False)
    torch.manual_seed(0)
    with device, torch.no_grad():
        model = AutoModel.from_config(config, dtype=torch.bfloat16).train()
        tokens = model.main_input_name == "input_ids"
        model = workload.prepare(model) if workload.prepare else model
        batch = torch.randint(1, 1024, workload.batch) if tokens else torch.randn(workload.batch).bfloat16()
        return model, batch, torch.randn_like(model(batch).last_hidden_state)


def _results(model: Any, batch: Tensor, upstream: Tensor) -> list[Tensor]:
    """A compiled model gives zeros for a parameter that is not used, where a plain one gives no gradient."""
    (hidden := model(batch).last_hidden_state).backward(upstream)
    trained = [each for each in model.parameters() if each.requires_grad]
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in trained]
    model.zero_grad()
    return [hidden.detach(), *gradients]


def _errors(found: Sequence[Tensor], exact: Sequence[Tensor]) -> Tensor:
    errors = torch.stack([(got - right).norm() for got, right in zip(found, exact, strict=True)])
    return errors.clamp_min(torch.finfo(errors.dtype).tiny)


def _step(model: Any, batch: Tensor, upstream: Tensor) -> None:
    model(batch).last_hidden_state.backward(upstream)
    model.zero_grad()


def _kernels_us(step: Run, repeats: int = 5) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(repeats):
            step()
        torch.cuda.synchronize()
    print(
        profile.key_averages().table(sort_by="device_time_total", row_limit=40, max_name_column_width=100), flush=True
    )
    on_gpu = [event.time_range for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return covered([(span.start, span.end) for span in on_gpu]) / repeats


def covered(spans: Sequence[tuple[float, float]]) -> float:
    """The length of their union. A kernel that is launched early spends its first part waiting for the one before."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(end, reached)
    return total


def _fused(model: Any) -> Any:
    warnings.filterwarnings("error", ".*unfused")  # or PyTorch's own layers would be timed as ours
    nn.fuse(model)
    return model


def _liger(model: Any) -> Any:
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    with llama_restored():
        apply_liger_kernel_to_llama(model=model.get_base_model(), rope=False, fused_linear_cross_entropy=False)
    return model


CONTENDERS: dict[str, Callable[[Any], Any]] = {
    RIVAL: each_layer_compiled,
    OURS: _fused,
    EAGER: lambda model: model,
    FLOOR: lambda model: each_layer_compiled(model.unload()),
    LIGER: _liger,
    "torch.compile, whole model": partial(torch.compile, dynamic=False),
    "back end, whole model": partial(torch.compile, backend="coda", dynamic=False),
}
