"""Fuses a tiny model of each of transformers' causal language models, and says whether it is right and whole."""

import copy
import faulthandler
import functools
import gc
import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from coda_agent import nn
from coda_agent.bench import figures, pool
from coda_agent.bench.figures import Row, Tables
from coda_agent.bench.shrinking import VOCABULARY, tiny_model
from coda_agent.bench.ties import without_ties
from coda_agent.errors import InputError, one_line
from coda_agent.nn import fusing

VERDICTS = ("whole", "partly", "wrong", "unfinished", "not built")
WHOLE, PARTLY, WRONG, UNFINISHED, UNBUILT = VERDICTS
ALLOWED = 1.5  # times eager's own error
# One batch's errors vary widely in a model this small. So batches are added while some ratio is too high.
LEAST_BATCHES, MOST_BATCHES = 2, 24
_TOKENS, _WORDS = (2, 16), range(8, VOCABULARY)  # the first few are special
_REGION, _LOSS, _LAYER, _BACKWARD = "coda_agent::region", "coda_agent::cross_entropy", "a layer", "the backward pass"

Errors = dict[str, list[Tensor]]  # of the loss and of each gradient, for each batch: ours, and eager's


def select(names: Sequence[str]) -> list[str]:
    if unknown := [name for name in names if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]:
        raise InputError(f"`{unknown[0]}` is not the `model_type` of a causal language model in this transformers")
    return list(dict.fromkeys(names or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))


def measure(types: Sequence[str], workers: int, seconds: int, out: Path, report: Callable[[str], None]) -> Tables:
    figures.share_compilers()
    rows: list[Row] = []
    jobs, judge = [pool.Job(name, ("row",)) for name in types], functools.partial(_in_a_worker, seconds)
    for name, results in pool.run_jobs(jobs, judge, workers, out / "models.log"):
        found: Any = results["row"]
        rows.append(found if isinstance(found, dict) else _row(name, UNFINISHED, found.note))
        report(f"{len(rows)}/{len(types)} {name}: {rows[-1]['verdict']}. {rows[-1]['note']}".strip())
    counts = Counter(row["verdict"] for row in rows)
    return {
        "Models": sorted(rows, key=lambda row: str(row["type"])),
        "Verdicts": [{"verdict": verdict, "types": counts[verdict]} for verdict in VERDICTS],
    }


def _in_a_worker(seconds: int, job: pool.Job[str], blame: pool.Blame) -> Any:
    torch.set_num_threads(1)
    gc.set_threshold(100_000)  # at the usual rate, collecting takes a tenth of the time to compile
    os.environ["CODA_AGENT_TUNING"] = "off"
    faulthandler.dump_traceback_later(seconds, exit=True)  # which works even while a kernel holds the interpreter
    try:
        return {"row": judge(job.case, "cuda" if torch.cuda.is_available() else "cpu")}
    finally:
        faulthandler.cancel_dump_traceback_later()


def judge(model_type: str, device: str) -> Row:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    batches = torch.randint(_WORDS.start, _WORDS.stop, (MOST_BATCHES, *_TOKENS)).to(device)
    try:
        eager = tiny_model(model_type).to(device, torch.bfloat16)
        exact = copy.deepcopy(eager).double()
        exact.set_experts_implementation("eager")  # PyTorch's grouped product has no fp64
        for model in (eager, exact):
            first, second = (_step(model, batches[0]) for _ in range(2))
            finite = all(x.isfinite().all() for x in first.values())
            if not (finite and torch.allclose(first["loss"], second["loss"], 1e-4)):
                raise InputError("its own loss is random or not finite")
        batches = without_ties(batches.flatten(0, 1), eager, exact, _WORDS).view_as(batches)
    except Exception as error:
        return _row(model_type, UNBUILT, one_line(error))
    try:
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            fused = nn.fuse(copy.deepcopy(eager))
            errors = _errors(fused, eager, exact, batches)
            missing = _missing(fused, batches[0])
    except Exception as error:
        return _row(model_type, WRONG, one_line(error))
    worst, ratio = _worst_ratio(errors)
    if not ratio <= ALLOWED:
        return _row(model_type, WRONG, f"{worst} is {ratio:.3g} times as far from fp64 as eager's")
    note = next((text for text in (str(warning.message) for warning in warned) if "unfused" in text), missing)
    return _row(model_type, PARTLY if note else WHOLE, note, ratio)


def _row(model_type: str, verdict: str, note: str, ratio: float | None = None) -> Row:
    return {"type": model_type, "verdict": verdict, "error over eager's": ratio, "note": " ".join(note.split())[:400]}


def _step(model: Any, tokens: Tensor) -> dict[str, Tensor]:
    model.zero_grad()
    outputs = model(input_ids=tokens, labels=tokens)
    with torch.profiler.record_function(_BACKWARD):
        outputs.loss.backward()
    found = {"loss": outputs.loss, "logits": outputs.logits}
    for name, weight in model.named_parameters():
        found[f"the gradient of {name}"] = torch.zeros_like(weight) if weight.grad is None else weight.grad
    return {name: x.detach().double() for name, x in found.items() if x is not None}


def _errors(fused: Any, eager: Any, exact: Any, batches: Tensor) -> Errors:
    found: Errors = defaultdict(list)
    for count, tokens in enumerate(batches, 1):
        ours, theirs, want = (_step(model, tokens) for model in (fused, eager, exact))
        for name in want.keys() - {"logits"}:
            errors = torch.stack([(got[name] - want[name]).norm() for got in (ours, theirs)])
            if name == "loss":  # a mean of errors of either sign, which in eager may cancel by luck
                each = (F.log_softmax(theirs["logits"], -1) - F.log_softmax(want["logits"], -1)).square().mean()
                errors[1] = errors[1].maximum((each / tokens.numel()).sqrt())
            found[name].append(errors)
        if count >= LEAST_BATCHES and _worst_ratio(found)[1] <= ALLOWED:
            break
    return found


def _worst_ratio(errors: Errors) -> tuple[str, float]:
    """Of the loss and the gradients, the one whose error is largest beside eager's, in root mean square."""
    sizes = {name: torch.stack(each).norm(dim=0) for name, each in errors.items()}
    ratios = {name: float((a / b).nan_to_num(torch.inf)) if a else 0.0 for name, (a, b) in sizes.items()}
    return max(ratios.items(), key=lambda pair: pair[1])


def _missing(fused: Any, tokens: Tensor) -> str:
    """What a profile of one step lacks, of all that a whole model's has."""
    ranges: list[Any] = []
    for _, layer in fusing.layers(fused):
        layer.register_forward_pre_hook(lambda *_: ranges.append(torch.profiler.record_function(_LAYER).__enter__()))
        layer.register_forward_hook(lambda *_: ranges.pop().__exit__(None, None, None))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        has_logits = "logits" in _step(fused, tokens)

    def spans(name: str) -> list[Any]:
        return [event.time_range for event in profile.events() if event.name == name]

    def regions(within: Any) -> int:
        return sum(within.start <= region.start <= within.end for region in spans(_REGION))

    if not (layers := spans(_LAYER)) or not all(map(regions, layers)):
        return "a layer's forward pass runs none of our kernels"
    if regions(spans(_BACKWARD)[0]) < len(layers):
        return "the backward pass runs fewer of our regions than there are layers"
    return "the loss is not chunked" if has_logits or not spans(_LOSS) else ""
