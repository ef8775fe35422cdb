"""A recorded script, as the text of a task file."""

import ast
import itertools
import json
import keyword
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from coda_agent.tasks.importer.dimensions import Dimensions
from coda_agent.tasks.importer.script import VARIABLE, Step
from coda_agent.tasks.sizes import Sizes


def input_name(text: str, taken: Collection[str]) -> str:
    """A name for an input that resembles the text, and hides nothing that a reference uses."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
    name = name if name.isidentifier() else f"layer_{name}"
    while keyword.iskeyword(name) or name in ("torch", "F", "float", *taken):
        name += "_"
    return name


def write_reference(names: dict[str, str], steps: Sequence[Step], results: Sequence[str]) -> str:
    """The function's source. `names` gives the inputs' variables their final names, in call order."""
    code = "".join(f"    {line}\n" for line in [*(step.code for step in steps), f"return {', '.join(results)}"])
    fresh = (name for index in itertools.count(1) if (name := f"h{index}") not in names.values())
    uses = Counter(VARIABLE.findall(code))
    final = {target: next(fresh) if uses[target] > 1 else "_" for step in steps for target in step.targets} | names
    body = VARIABLE.sub(lambda match: final[match[0]], code)
    source = ast.unparse(ast.parse(f"def reference({', '.join(names.values())}):\n{body}"))
    return re.sub(r"return \((.*[^,])\)$", r"return \1", source) if len(results) > 1 else source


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
