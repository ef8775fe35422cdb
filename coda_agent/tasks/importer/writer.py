"""A recorded script, as the text of a task file."""

import ast
import itertools
import json
import keyword
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch

from coda_agent.tasks.importer.dimensions import Dimensions
from coda_agent.tasks.importer.script import VARIABLE, Step
from coda_agent.tasks.sizes import Sizes


def input_name(text: str, taken: Collection[str]) -> str:
    """A name for an input that resembles the text, and hides nothing that a reference uses."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    name = name if name.isidentifier() else f"layer_{name}"
    while keyword.iskeyword(name) or name in ("torch", "F", "float", "dropout", *taken):
        name += "_"
    return name


def write_reference(
    names: dict[str, str], steps: Sequence[Step], results: Sequence[str], stems: Mapping[str, str] = {}
) -> str:
    """The function's source. `names` gives the inputs' variables their final names, in call order.

    Any other variable is numbered after its stem, unless it alone has that stem.
    """
    code = "".join(f"    {line}\n" for line in [*(step.code for step in steps), f"return {', '.join(results)}"])
    uses, final = Counter(VARIABLE.findall(code)), dict(names)
    targets = [target for step in steps for target in step.targets if target not in names]
    sharing = Counter(stems.get(target) for target in targets)
    for target in targets:
        stem = stems.get(target, "h")
        choices = itertools.chain([stem] * (sharing[stem] == 1), (f"{stem}{index}" for index in itertools.count(1)))
        final[target] = next(name for name in choices if name not in final.values()) if uses[target] > 1 else "_"
    body = VARIABLE.sub(lambda match: final[match[0]], code)
    source = ast.unparse(ast.parse(f"def reference({', '.join(names.values())}):\n{body}"))
    return re.sub(r"return \((.*[^,])\)$", r"return \1", source) if len(results) > 1 else source


def declaration(dtype: str, shape: Sequence[str], values: str) -> str:
    written = f"{dtype}[{', '.join(shape)}]"
    return written if values == "normal" else f'{{type: "{written}", values: {values}}}'


def indices(example: torch.Tensor, shape: Sequence[str], dimensions: Dimensions) -> str:
    """The `values` of integers. They are presumably indices into the smallest other dimension that holds them all."""
    least, most = int(example.min()), int(example.max())
    limits = [name for name, size in dimensions.sizes.items() if size > most and name not in shape]
    limit = min(limits, key=dimensions.sizes.__getitem__, default=max(most + 1, 1))
    return f"{{below: {limit}{f', ignore: {least}' if least < 0 else ''}}}"


def write_task(
    name: str, about: str, notices: Sequence[str], inputs: Mapping[str, str], reference: str, dimensions: Dimensions
) -> str:
    lines = [f"# {notice}" for notice in notices]
    lines += [f"name: {name}", f"about: {json.dumps(about)}", "inputs:"]
    lines += [f"  {key}: {declaration}" for key, declaration in inputs.items()]
    lines += ["reference: |", *(f"  {line}" for line in reference.splitlines())]
    if dimensions.multiple_of:
        lines.append(f"multiple_of: {_flow(dimensions.multiple_of)}")
    return "\n".join([*lines, "shapes:", f"  - {_flow(dimensions.sizes)}", ""])


def _flow(sizes: Sizes) -> str:
    return "{" + ", ".join(f"{name}: {value}" for name, value in sizes.items()) + "}"
