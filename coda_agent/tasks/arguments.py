"""Drawing a task's arguments."""

import math
import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

from coda_agent.quantized import QuantizedTensor
from coda_agent.tasks.code import Code
from coda_agent.tasks.inputs import Argument, Below, Experts, Gaussian, ScalarInput, TensorInput
from coda_agent.tasks.model import Task
from coda_agent.tasks.routing import draw_experts
from coda_agent.tasks.sizes import Sizes

Edit = Callable[[dict[str, Any]], Mapping[str, Argument]]
"""Changes drawn values in place or returns new ones, by name, before `prepare` derives others from them."""

_DEFAULT_BELOW = 16
_IGNORED_SHARE = 1 / 8


def _scale_rows(x: torch.Tensor) -> torch.Tensor:
    if x.ndim < 2:
        return x
    rows = x.shape[:-1]
    return x.mul_(torch.logspace(-10, 4, rows.numel(), base=2, device=x.device).view(*rows, 1))


def _add_outliers(x: torch.Tensor) -> torch.Tensor:
    if x.ndim:
        x[..., ::29] *= 30
    return x


# What each distribution does to the standard normal values of an activation.
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x,
    "tiny": lambda x: x.mul_(2**-10),
    "large": lambda x: x.mul_(32),
    "shifted": lambda x: x.add_(1),
    "row_scales": _scale_rows,
    "outliers": _add_outliers,
}
DISTRIBUTIONS = tuple(_ACTIVATIONS)


def meta_arguments(task: Task, sizes: Mapping[str, int]) -> tuple[Argument, ...]:
    """Arguments with shapes and dtypes but no memory."""
    arguments = task.placeholders(sizes)
    if task.backward:
        saved, others = task.backward.forward(arguments)
        arguments += tuple(torch.empty(x.shape, dtype=x.dtype, device="meta") for x in (*saved, *others))
    return arguments


def draw(
    task: Task,
    sizes: Mapping[str, int],
    seed: int = 0,
    distribution: str = "normal",
    device: torch.device | str = "cpu",
    vary_scalars: bool = False,
    edit: Edit | None = None,
) -> tuple[Argument, ...]:
    """Random arguments, the same for one seed and kind of device. `distribution` shapes activations and routing."""
    generator = torch.Generator(device).manual_seed(seed)
    arguments = draw_declared(task, sizes, generator, distribution, vary_scalars, edit)
    if not task.backward:
        return arguments
    saved, others = task.backward.forward(arguments)
    noise = (torch.randn(x.shape, generator=generator, device=generator.device).to(x.dtype) for x in others)
    return *arguments, *(x.contiguous() for x in saved), *noise


def draw_declared(
    task: Task,
    sizes: Mapping[str, int],
    generator: torch.Generator,
    distribution: str,
    vary_scalars: bool,
    edit: Edit | None = None,
) -> tuple[Argument, ...]:
    """The arguments that the file declares: for a backward task, those of the forward pass."""
    bound, seed = task.bind(sizes), generator.initial_seed()
    factors = random.Random(seed)
    arguments: dict[str, Argument] = {}
    for entry in task.declared:
        if isinstance(entry, ScalarInput):
            # Towards zero only, and from zero to below one, so that a probability or a decay stays in its range.
            varied = vary_scalars and isinstance(entry.value, float)
            arguments[entry.name] = (entry.value or 1) * factors.uniform(0.5, 0.9) if varied else entry.value
        else:
            arguments[entry.name] = _draw_tensor(entry, bound, distribution, generator).to(entry.dtype)
    if edit:
        arguments |= edit(arguments)
    if task.prepare:
        arguments |= _prepared(task, task.prepare, arguments, bound, seed)
    for entry in task.tensors:
        if isinstance(value := arguments[entry.name], torch.Tensor) and not isinstance(value, QuantizedTensor):
            arguments[entry.name] = entry.held(value)
    return tuple(arguments.values())


def _draw_tensor(entry: TensorInput, sizes: Sizes, distribution: str, generator: torch.Generator) -> torch.Tensor:
    shape, values = entry.shape_at(sizes), entry.values
    if isinstance(values, Experts):
        return draw_experts(shape, values.limit.at(sizes), distribution, generator)
    if isinstance(values, Below):
        return _draw_indices(shape, values.limit.at(sizes), values.ignore, generator)
    if values == "seed":  # with room to add to it
        return torch.randint(-(2**62), 2**62, shape, generator=generator, device=generator.device)
    if not entry.dtype.is_floating_point and not isinstance(values, Gaussian):
        least, limit = int(values == "positive"), 2 if entry.dtype == torch.bool else _DEFAULT_BELOW
        return torch.randint(least, limit, shape, generator=generator, device=generator.device)
    x = torch.empty(shape, dtype=torch.float32, device=generator.device)
    if isinstance(values, Gaussian):
        return x.normal_(values.mean, values.std, generator=generator)
    if values == "positive":
        return x.uniform_(0.5, 1.5, generator=generator)
    if values == "weight":
        return x.normal_(0, 1 / math.sqrt(max((1, *shape[-1:]))), generator=generator)
    return _ACTIVATIONS[distribution](x.normal_(generator=generator))


def _draw_indices(shape: tuple[int, ...], limit: int, ignore: int | None, generator: torch.Generator) -> torch.Tensor:
    count = math.prod(shape)
    indices = torch.randint(limit, (count,), generator=generator, device=generator.device)
    if ignore is not None:
        ignored = torch.rand(count, generator=generator, device=generator.device) < _IGNORED_SHARE
        ignored[:1], ignored[1:2] = False, True  # some are always ignored, and never all
        indices.masked_fill_(ignored, ignore)
    if count >= 4:
        indices[2], indices[3] = 0, limit - 1  # both ends of the range, which chance would seldom reach
    return indices.view(shape)


def _prepared(task: Task, prepare: Code, drawn: dict[str, Argument], sizes: Sizes, seed: int) -> dict[str, Argument]:
    """The inputs that `prepare` replaces. It makes tensors on the arguments' device, from a seeded generator."""
    scope = {**sizes, **drawn}
    device = next(value.device for value in drawn.values() if isinstance(value, torch.Tensor))
    on_gpu = device.type == "cuda"
    with torch.random.fork_rng([device] if on_gpu else []), device:
        (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(seed + 1)
        result = prepare(*(scope[name] for name in prepare.parameters))
    if isinstance(result, tuple | list) and len(result) == len(drawn):
        result = dict(zip(drawn, result, strict=True))
    if not isinstance(result, dict):
        raise prepare.error("must return a dict from input names to their new values, or a tuple of all the inputs")
    if unknown := [name for name in result if name not in drawn]:
        raise prepare.error(f"returned `{unknown[0]}`, which is not an input")
    for entry in task.tensors:
        if entry.name in result:
            value, shape = result[entry.name], list(entry.shape_at(sizes))
            found = list(value.shape) if isinstance(value, torch.Tensor) else type(value).__name__
            if found != shape:
                raise prepare.error(f"returned {found} for `{entry}`, which is {shape} here")
            if isinstance(value, QuantizedTensor) and _kind(value) != _kind(entry.placeholder(sizes)):
                raise prepare.error(f"returned {value} for `{entry}`")
            result[entry.name] = value.detach().to(device, entry.dtype).contiguous()
    return result


def _kind(value: Argument) -> object:
    return (value.dtype, value.quantization) if isinstance(value, QuantizedTensor) else None
