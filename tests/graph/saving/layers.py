"""Small layers, and their two passes as a partitioner splits them."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_function
from torch._inductor.decomposition import select_decomp_table
from torch.nn import functional as F

from coda_agent.graph.backend.inductor import WHOLE
from coda_agent.graph.saving import partition

B, T, D, FFN, HEAD = 3, 20, 96, 160, 16


def rms_norm(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def spelt_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x**3)))


def gated(x, stream, w_out, gain, w_gate, w_up, w_down):
    hidden = stream + F.linear(x, w_out)
    normed = rms_norm(hidden, gain)
    return hidden + F.linear(F.silu(F.linear(normed, w_gate)) * F.linear(normed, w_up), w_down)


def plain(x, stream, w_out, gain, shift, w_up, bias, w_down, activation=spelt_gelu):
    hidden = stream + F.linear(x, w_out)
    return hidden + F.linear(activation(F.linear(F.layer_norm(hidden, [D], gain, shift), w_up, bias)), w_down)


def before_attention(x, gain, w_q, w_k, head_gain, cos, sin):
    def head(w):
        z = rms_norm(F.linear(normed, w).unflatten(-1, (-1, HEAD)), head_gain).transpose(1, 2)
        return z * cos + torch.cat((-z[..., HEAD // 2 :], z[..., : HEAD // 2]), -1) * sin

    normed = rms_norm(x, gain)
    return head(w_q), head(w_k)


_PLAIN = [(B, T, D), (B, T, D), (D, D), (D,), (D,), (FFN, D), (FFN,), (D, FFN)]
LAYERS = {
    "swiglu": (gated, [(B, T, D), (B, T, D), (D, D), (D,), (FFN, D), (FFN, D), (D, FFN)]),
    "spelt gelu": (plain, _PLAIN),
    "gelu": (partial(plain, activation=F.gelu), _PLAIN),
    "relu": (partial(plain, activation=F.relu), _PLAIN),
    "tanh": (partial(plain, activation=torch.tanh), _PLAIN),
    "rope": (before_attention, [(B, T, D), (D,), (D, D), (HEAD, D), (HEAD,), (1, T, HEAD), (1, T, HEAD)]),
}


def draw(shapes, dtype):
    """The values are the same in every dtype. Only a table needs no gradient."""
    generator = torch.Generator().manual_seed(0)
    drawn = [torch.randn(shape, generator=generator) / (shape[1] ** 0.5 if len(shape) == 2 else 1) for shape in shapes]
    return [x.half().bfloat16().to(dtype).requires_grad_(x.shape[0] > 1) for x in drawn]


def step(function, arguments):
    """The results, and then the gradients."""
    results = function(*arguments)
    results = results if isinstance(results, tuple | list) else [results]
    given = draw([result.shape for result in results], torch.float64)
    upstream = [torch.empty_like(x).copy_(each.detach()) for x, each in zip(results, given, strict=True)]
    return [*results, *torch.autograd.grad(results, [x for x in arguments if x.requires_grad], upstream)]


@dataclass
class Passes:
    """A function as its two graphs, which are known once it has been called. `visit` may change each."""

    function: object
    partitioner: object = partition
    visit: object = lambda graph: None

    def __call__(self, *arguments):
        def split(joint, inputs, **options):
            self.forward, self.backward = self.partitioner(joint, inputs, **options)
            self.results = options["num_fwd_outputs"]
            self.visit(self.forward)
            self.visit(self.backward)
            return self.forward, self.backward

        def compiler(graph, _):
            return torch._functorch.aot_autograd.make_boxed_func(fx.Interpreter(graph).run)

        rules = {op: rule for op, rule in select_decomp_table().items() if op not in WHOLE}
        return aot_function(self.function, compiler, partition_fn=split, decompositions=rules)(*arguments)

    def saved(self):
        """The numbers a token that are kept, in each tensor that is no input and has more than a few."""

        def storages(nodes):
            return {x.untyped_storage(): x for node in nodes if isinstance(x := node.meta["val"], torch.Tensor)}

        inputs = storages(self.forward.graph.find_nodes(op="placeholder"))
        kept = storages(self.forward.graph.output_node().args[0][self.results :])
        widths = (x.numel() // (B * T) for storage, x in kept.items() if storage not in inputs)
        return sorted(width for width in widths if width >= HEAD)
