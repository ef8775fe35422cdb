"""The modules that a graph's nodes come from."""

import re
from collections import defaultdict
from collections.abc import Iterable

from torch import fx

# Dynamo spells a path as L['self'].layers[0]._modules['mlp'], or with getattr.
_SPELLING = re.compile(r"\b[LG]\['\w+'\]|getattr\(|\b_modules\b|\b_orig_mod\b|\.forward\.__self__\b")
SHOWN = 3


def modules_of(nodes: Iterable[fx.Node]) -> tuple[str, ...]:
    """The innermost for each node, by its name within the compiled model."""
    stacks = (node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") for node in nodes)
    paths = (list(stack.values())[-1][0] for stack in stacks if stack)
    names = (".".join(re.findall(r"\w+", _SPELLING.sub("", path))) for path in paths)
    return tuple(dict.fromkeys(filter(None, names)))


def listed(modules: Iterable[str]) -> str:
    """In few words. Repeated layers are written once, with a star for their number."""
    alike = defaultdict(list)
    for name in modules:
        alike[re.sub(r"(?<![^.])\d+(?=\.)", "*", name)].append(name.split("."))
    kinds = [
        ".".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*names, strict=True))
        for names in alike.values()
    ]
    more = f" and {len(kinds) - SHOWN} more" if len(kinds) > SHOWN else ""
    return ", ".join(kinds[:SHOWN]) + more or "the model's own code"
