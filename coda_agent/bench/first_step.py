"""`bench first-step`: how long a first training step takes in a new process, with empty caches and with full ones.

Each such process runs this file, which so imports nothing at its top that a contender should pay for.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from coda_agent.errors import MachineError

if TYPE_CHECKING:
    from coda_agent.bench.figures import Row, Tables

EAGER, RIVAL, OURS = "eager", "torch.compile", "nn.fuse"
RUNS = ((EAGER, "cold"), (RIVAL, "cold"), (RIVAL, "warm"), (OURS, "cold"), (OURS, "warm"))
CACHES = ("CODA_AGENT_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_TINY = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_SAID = "first step:"  # begins our own lines, since libraries print too


def case_of(model_type: str, widths: Mapping[str, Any], layers: int, device: torch.device) -> dict[str, Any]:
    """The kernels' interpreter is too slow for a real model, so a CPU gets a tiny one."""
    sizes, batch = ({"vocab_size": 128_256}, (2, 2048)) if device.type == "cuda" else (_TINY, (2, 8))
    settings = {**widths, **sizes, "model_type": model_type, "num_hidden_layers": layers}
    return {"settings": settings, "batch": batch, "device": str(device)}


def measure(case: Mapping[str, Any], out: Path, report: Callable[[str], None]) -> "Tables":
    """The processes do their imports side by side, and then take their steps one at a time."""
    found, path = {}, out / "first-step.log"
    with ExitStack() as stack:
        folder, log = stack.enter_context(tempfile.TemporaryDirectory()), stack.enter_context(path.open("w"))
        processes = {}
        for contender, caches in RUNS:
            command = [sys.executable, "-m", __name__, json.dumps({**case, "contender": contender})]
            environment = os.environ | {name: str(Path(folder, contender, name)) for name in CACHES}
            environment |= {"CODA_AGENT_CHOICES": ""}
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment, text=True
            )
            processes[contender, caches] = stack.enter_context(process)
            stack.callback(process.kill)
        for process in processes.values():
            _heard(process, path)
        for (contender, caches), process in processes.items():
            print(file=process.stdin, flush=True)
            found[contender, caches] = _heard(process, path)
            process.wait()
            report(f"{contender}, {caches}: {found[contender, caches]['seconds']:.1f} s")
    return tabulate(found)


def tabulate(found: Mapping[tuple[str, str], Mapping[str, float]]) -> "Tables":
    rows: list[Row] = [
        {
            "contender": contender,
            "caches": caches,
            **result,
            "over torch.compile's": result["seconds"] / found[RIVAL, caches]["seconds"],
            "more than eager's": result["seconds"] - found[EAGER, "cold"]["seconds"],
        }
        for (contender, caches), result in found.items()
    ]
    return {"The first step": rows}


def _heard(process: "subprocess.Popen[str]", log: Path) -> Any:
    for line in process.stdout or ():
        if line.startswith(_SAID):
            return json.loads(line.removeprefix(_SAID))
    raise MachineError(f"a contender's process failed, and {log} says why")


def each_layer_compiled(model: Any) -> Any:
    """The rival, here and in `bench steps`."""
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.compile(dynamic=False)
    return model


def first_step(contender: str, settings: dict[str, Any], batch: list[int], device: str) -> dict[str, float]:
    """From the call that fuses or compiles a model, with its imports, until the gradients are ready."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.bfloat16).train()
        tokens = torch.randint(1, model.config.vocab_size, batch)
    tokens.sum().item()  # waits for the weights to be drawn
    start = time.perf_counter()
    if contender == OURS:
        from coda_agent import nn

        nn.fuse(model)
    elif contender == RIVAL:
        each_layer_compiled(model)
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss  # or torch.compile would trace each layer anew
    loss.backward()
    value = loss.item()  # waits for the backward pass too
    return {"seconds": time.perf_counter() - start, "loss": value}


if __name__ == "__main__":
    import warnings

    warnings.filterwarnings("error", ".*unfused")  # or PyTorch's own layers would be timed as ours
    print(_SAID, "null", flush=True)
    input()
    print(_SAID, json.dumps(first_step(**json.loads(sys.argv[1]))), flush=True)
