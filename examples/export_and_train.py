"""Solve an operator, export it as a PyTorch op with its derived backward pass, and train through it."""

import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import torch


def coda_agent(folder: str, *words: str) -> None:
    """The same as typing `coda-agent ...` in that folder."""
    subprocess.run([sys.executable, "-m", "coda_agent", *words], cwd=folder, check=True)


task = Path(__file__).with_name("gated_projection.yaml")
with tempfile.TemporaryDirectory() as folder:
    coda_agent(folder, "solve", str(task.absolute()), "--turns", "1", "--out", "run")
    coda_agent(folder, "export", "run")
    # In your own project, keep that file and write `from gated_projection import gated_projection`.
    gated_projection = runpy.run_path(f"{folder}/gated_projection.py")["gated_projection"]

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x, gate, teacher = (torch.randn(shape, device=device) for shape in [(128, 16), (128, 32), (32, 16)])
target = (x @ teacher.T + 1) * torch.sigmoid(gate)

w, bias = (torch.zeros(shape, device=device, requires_grad=True) for shape in [(32, 16), (32,)])
optimizer, losses = torch.optim.SGD([w, bias], lr=25), []
for _ in range(10):
    with torch.autocast(device, torch.bfloat16):  # the weights stay fp32, and the op multiplies in bf16
        loss = (gated_projection(x, w, bias, gate) - target).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

assert losses[-1] < losses[0] / 20
print(f"The loss fell from {losses[0]:.3f} to {losses[-1]:.3f}.")
