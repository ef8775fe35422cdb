"""A model of transformers', from its configuration alone, cut as `nn.fuse` cuts it: one layer at a time."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from coda_agent.agent.optimize.subject import DEVICE, INFERENCE, TRAINING, Mode
from coda_agent.errors import InputError, one_line
from coda_agent.graph.backend.explanation import Explanation, explain
from coda_agent.nn import fuse
from coda_agent.nn.fusing.finding import joined, parts
from coda_agent.tasks.importer.kernelbench import Problem

_PADDED = Mode("training with padding", gradients=True, variant=True)  # as under `Trainer`
_CACHED = tuple(replace(mode, name=f"{mode.name} with a cache", variant=True) for mode in (TRAINING, INFERENCE))


class Checkpoint:
    """The step leaves out the head and the loss, which `fuse` runs on kernels that are no library's.

    It has no cache, which would give each layer a graph of its own under torch.compile.
    """

    def __init__(
        self, place: str, tokens: tuple[int, int], dtype: torch.dtype | None, autocast: torch.dtype | None
    ) -> None:
        self.name, self.tokens, self.autocast = Path(place).name, tokens, autocast
        try:
            import transformers
        except ModuleNotFoundError as error:
            raise InputError("`hf:` needs transformers: pip install 'coda-agent[hf]'") from error
        if place.startswith(("/", ".", "~")) and not Path(place := str(Path(place).expanduser())).exists():
            raise InputError(f"there is no folder {place}")
        try:
            self.config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
            self._made = functools.partial(
                transformers.AutoModel.from_config, self.config, dtype=dtype or self.config.dtype or torch.float32
            )
            with torch.device("meta"):
                self._model = self._made().train()
        except Exception as error:
            raise InputError(f"cannot make a model from the configuration of {place}: {one_line(error)}") from error
        self._caches = bool(getattr(self.config.get_text_config(), "use_cache", False))
        pads = self._model.main_input_name == "input_ids"
        self.modes = (TRAINING, INFERENCE, *[_PADDED] * pads, *_CACHED * self._caches)
        self._parts = parts(self._model)
        inside = {module for part in self._parts for module in part.modules()}
        for module in (module for module in self._model.modules() if module not in inside):
            for name, x in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                zeros = _zeros(x)
                setattr(
                    module, name, torch.nn.Parameter(zeros, x.requires_grad) if name in module._parameters else zeros
                )

    def explained(self, mode: Mode) -> list[tuple[Explanation, int]]:
        """The model's own code runs on real tensors, since with fake ones it would build masks that it does not need.

        So its layers get the arguments that they will get under `fuse`. They have no weights, and return zeros.
        """
        found: dict[Hashable, Explanation] = {}
        calls = Counter[Hashable]()

        def stand_in(part: Any, /, *args: Any, **kwargs: Any) -> Any:
            forward = type(part).forward.__get__(part)
            calls[kind := _kind(part, (args, kwargs))] += 1
            if kind not in found:
                found[kind] = _within(self._parts[part], explain(forward, args, kwargs, None))
            args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta"), (args, kwargs))
            try:
                with torch.no_grad():
                    outputs = forward(*args, **kwargs)
            except (RuntimeError, NotImplementedError):  # it reads values, as to route tokens to experts
                outputs = next(x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor))
            return tree_map_only(Tensor, _activation, outputs)

        inputs = self._inputs(self._model) | self._cache(mode in _CACHED)
        if mode is _PADDED:
            inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
            inputs["attention_mask"][0, -1] = 0
        for part in self._parts:
            part.forward = functools.partial(stand_in, part)
        try:
            with mode.entered(self._model, self.autocast):
                self._model(**inputs)
        except Exception as error:
            batch = "x".join(map(str, self.tokens))
            raise InputError(f"cannot run {self.name} on --tokens {batch}: {one_line(error)}") from error
        return [(found[kind], count) for kind, count in calls.items()]

    def whole(self) -> Problem:
        with torch.device(DEVICE):
            model = self._made().train()
        return Problem(model, (), self._inputs(model) | self._cache(False))

    def with_inductor(self, model: Any) -> Callable[..., Any]:
        for part in parts(model):
            part.compile(dynamic=False)
        return model

    def with_our_kernels(self, model: Any, library: Path | None) -> Callable[..., Any]:
        return fuse(model, library=library)

    def _cache(self, used: bool) -> dict[str, Any]:
        return {"use_cache": used} if self._caches else {}

    def _inputs(self, model: Any) -> dict[str, Any]:
        generator = torch.Generator(DEVICE).manual_seed(0)
        if model.main_input_name == "pixel_values":
            size = self.config.image_size
            shape = self.tokens[0], self.config.num_channels, *([size] * 2 if isinstance(size, int) else size)
            return {"pixel_values": torch.randn(shape, dtype=model.dtype, device=DEVICE, generator=generator)}
        if model.main_input_name != "input_ids":
            raise InputError(f"{self.name} takes `{model.main_input_name}`, and not tokens: write it as a FILE")
        tokens = torch.randint(
            self.config.get_text_config().vocab_size, self.tokens, device=DEVICE, generator=generator
        )
        return dict.fromkeys(["input_ids", *["decoder_input_ids"] * self.config.is_encoder_decoder], tokens)


def _zeros(like: Tensor) -> Tensor:
    """They take no memory."""
    return torch.zeros((), dtype=like.dtype, device=DEVICE).expand(like.shape)


def _activation(like: Tensor) -> Tensor:
    needs_gradient = torch.is_grad_enabled() and like.is_floating_point()
    return torch.zeros_like(like, device=DEVICE, requires_grad=needs_gradient)


def _kind(part: torch.nn.Module, arguments: Any) -> Hashable:
    """Layers of one kind have the same graph."""
    settings = [
        (type(module), [(name, x) for name, x in vars(module).items() if _is_setting(name, x)])
        for module in part.modules()
    ]
    values = itertools.chain(part.parameters(), tree_leaves(arguments))
    return repr([*settings, *((x.shape, x.dtype) if isinstance(x, Tensor) else type(x) for x in values)])


def _is_setting(name: str, value: Any) -> bool:
    return isinstance(value, int | float | str | None) and name not in ("layer_idx", "layer_id")


def _within(name: str, explanation: Explanation) -> Explanation:
    """With each module named from the top of the model, and a star for the layer's number."""
    name = ".".join("*" if step.isdecimal() else step for step in name.split("."))

    def named(each: Any) -> Any:
        inner = (module.removeprefix("__self__").lstrip(".") for module in each.modules or [""])
        return replace(each, modules=tuple(joined(name, module) for module in inner))

    regions, left_out = (tuple(map(named, some)) for some in (explanation.regions, explanation.left_out))
    return replace(explanation, regions=regions, left_out=left_out)
