"""Tasks that are not built in, each with the fewest blocks that the rewriter's rules reach."""

import re
import textwrap
from dataclasses import dataclass

from coda_agent.tasks import parse_task

SIZES = {"M": 4096, "N": 1536, "K": 1024, "H": 3072, "B": 8, "T": 512, "S": 640, "V": 8192, "L": 4096, "R": 16}
FIXED = {"Dh": 64, "Hq": 4, "Hk": 2, "E": 8}

# What a name means in a case that doesn't declare it.
INPUTS = {
    "x": "bf16[M, K]",
    "xs": "bf16[B, T, K]",
    "w": '{type: "bf16[N, K]", values: weight}',
    "w2": '{type: "bf16[N, K]", values: weight}',
    "down": '{type: "bf16[K, N]", values: weight}',
    "b": "bf16[N]",
    "g": "bf16[N]",
    "gk": "bf16[K]",
    "res": "bf16[M, N]",
    "r": '{type: "fp32[M]", values: positive}',
    "labels": '{type: "int64[M]", values: {below: N}}',
    "padded": '{type: "int64[M]", values: {below: N, ignore: -100}}',
    "wq": '{type: "bf16[Hq*Dh, K]", values: weight}',
    "cos": "fp32[M, Dh/2]",
    "sin": "fp32[M, Dh/2]",
    "seed": '{type: "int64[]", values: seed}',
    "p": "0.1",
    "eps": "1e-5",
    "alpha": "0.3",
}

HELPERS = {
    "rotate_half": "def rotate_half(t):\n    a, b = t.chunk(2, -1)\n    return torch.cat((-b, a), -1)\n",
}


@dataclass(frozen=True)
class Case:
    """`inputs` are names from INPUTS or `name: declaration`, between semicolons. A `body` of one line is returned."""

    blocks: int
    inputs: str
    body: str
    more: str = ""

    def task(self):
        entries = [entry.strip().partition(": ") for entry in self.inputs.split(";")]
        declared = {name: text or INPUTS[name] for name, _, text in entries}
        words = set(re.findall(r"\w+", " ".join(declared.values())))
        sizes = {name: size for name, size in (SIZES | FIXED).items() if name in words}
        body = textwrap.dedent(self.body).strip()
        code = f"def reference({', '.join(declared)}):\n"
        code += textwrap.indent(body if "return " in body else f"return {body}", "    ")
        code = "".join(text for name, text in HELPERS.items() if name in body) + code
        lines = [
            "name: unseen",
            "about: A test case.",
            "inputs:",
            *(f"  {name}: {text}" for name, text in declared.items()),
            "reference: |",
            textwrap.indent(code, "  "),
            f"shapes: [{sizes}]",
            f"fixed: {[name for name in sizes if name in FIXED]}",
            self.more,
        ]
        return parse_task("\n".join(lines), "case.yaml")


def weight(shape):
    return f'{{type: "bf16[{shape}]", values: weight}}'


def groups_of(width):
    return f"multiple_of: {{N: {width}}}"


PRODUCTS = {
    "addmm with its scalars": Case(1, "x; w; res; alpha", "torch.addmm(res, x, w.T, beta=1 - alpha, alpha=alpha)"),
    "weight stored as K by N": Case(1, f"x; w: {weight('K, N')}; b", "F.relu(x @ w + b)"),
    "einsum over a batch": Case(1, "xs; w; b", "F.silu(torch.einsum('btk,nk->btn', xs, w) + b)"),
    "einsum into heads": Case(1, f"xs; w: {weight('K, Hq, Dh')}", "torch.einsum('btk,khd->bhtd', xs, w).tanh()"),
    "batched product": Case(1, "xs; y: bf16[B, S, K]", "torch.bmm(xs, y.mT) * xs.shape[-1] ** -0.5"),
    "batched heads": Case(
        1, "q: bf16[B, Hq, T, Dh]; k: bf16[B, Hq, S, Dh]", "q @ k.transpose(-1, -2) / math.sqrt(q.size(-1))"
    ),
    "weight on the left": Case(1, "x; w; b", "(w @ x.T).T + b"),
    "weight on the left of a batch": Case(1, "y: bf16[B, K, T]; w; b", "torch.relu(w @ y + b[:, None])"),
    "transposed activations": Case(1, "x; dy: bf16[M, N]", "dy.T @ x"),
    "widened operands": Case(1, "x; w; b", "(x.float() @ w.float().T + b.float()).to(x.dtype)"),
    "operands of two dtypes": Case(2, "x: fp32[M, K]; w", "x @ w.float().T"),
    "sum of products": Case(1, f"x; w; y: bf16[M, H]; v: {weight('N, H')}; b", "F.linear(x, w, b) + y @ v.T"),
    "difference of products": Case(1, "x; w; y: bf16[M, K]; w2", "x @ w.T - y @ w2.T"),
    "concatenated activations": Case(1, f"x; y: bf16[M, H]; w: {weight('N, K+H')}", "torch.cat([x, y], -1) @ w.T"),
    "concatenated weights": Case(1, "x; w; w2", "F.glu(x @ torch.cat([w, w2]).T)"),
    "lora scaled by its rank": Case(
        2,
        f"x; w; a: {weight('R, K')}; up: {weight('N, R')}; alpha",
        "F.linear(x, w) + F.linear(F.linear(x, a), up) * (alpha / a.shape[0])",
    ),
    "lora with integer arguments": Case(
        2,
        f"x; w; a: {weight('rank, K')}; up: {weight('N, rank')}; alpha: 32; rank: 16",
        "x @ w.T + alpha / rank * (x @ a.T @ up.T)",
    ),
    "lora after a norm": Case(
        3,
        f"x; down; gk: bf16[N]; w: {weight('H, N')}; a: {weight('R, N')}; up: {weight('H, R')}; eps",
        "h = x @ down\nn = h * torch.rsqrt(h.square().mean(-1, True) + eps) * gk\nreturn n @ w.T + n @ a.T @ up.T",
    ),
    "gated mlp with a residual": Case(2, "x; w; w2; down", "x + (F.silu(x @ w.T) * (x @ w2.T)) @ down.T"),
    "residual that skips a product": Case(
        3, "x; w; down; w2", "h = x @ w.T\nreturn h + torch.relu(torch.tanh(h) @ down.T) @ w2.T"
    ),
    "scaled rows of an input": Case(1, "x; w; r", "(x * r[:, None]).to(x.dtype) @ w.T"),
    "scaled rows of a weight": Case(1, "x; w; g", "x @ (w * g[:, None]).T"),
    "one output column": Case(1, "x; w; v: bf16[1, N]", "F.linear(F.relu(x @ w.T), v).squeeze(-1)"),
    "matrix times vector": Case(1, "x; gk", "torch.mv(x, gk).sigmoid()"),
    "row sum with no product": Case(1, "x; w; b; alpha", "(F.linear(x, w, b) / 2).sum(1, keepdim=True) * alpha"),
    "column mean with no product": Case(1, "x; w", "(x @ w.T).mean(0)"),
    "pointwise convolution": Case(1, "y: bf16[B, K, T]; w: bf16[N, K, 1]; b", "F.relu(F.conv1d(y, w, b))"),
    "repeated key heads": Case(1, "q: bf16[B, Hq, T, Dh]; k: bf16[B, Hk, S, Dh]", "q @ k.repeat_interleave(2, 1).mT"),
    "integer weight with scales": Case(2, "x; q: int32[N, K]; g", "x @ ((q - 8).to(x.dtype) * g[:, None]).T"),
    "looked-up rows": Case(2, 'w; e: bf16[V, K]; ids: {type: "int64[M]", values: {below: V}}', "e[ids] @ w.T"),
    "last position only": Case(1, "xs; w", "(xs @ w.T)[:, -1]"),
    "size-one dimensions": Case(1, "x: bf16[M, 1, K]; w; b: bf16[1, 1, N]", "(x @ w.T + b).unsqueeze(-1).exp()"),
}

MAPS = {
    **{
        name: Case(1, "x; w", f"F.{name}(x @ w.T)")
        for name in [
            "selu",
            "celu",
            "relu6",
            "logsigmoid",
            "softsign",
            "tanhshrink",
            "softshrink",
            "hardshrink",
            "hardswish",
            "leaky_relu",
        ]
    },
    "softplus with a slope": Case(1, "x; w; alpha", "F.softplus(x @ w.T, beta=alpha, threshold=1.0)"),
    "prelu": Case(1, "x; w; g", "F.prelu(x @ w.T, g)"),
    "squared relu": Case(1, "x; w", "F.relu(x @ w.T).square()"),
    "gelu spelt out": Case(
        1, "x; w", "z = x @ w.T\nreturn 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3)))"
    ),
    "arithmetic on scalars": Case(
        1, "x; w; res; alpha; p: 0.1", "(1 - alpha) * (x @ w.T) / (1 - p) + math.sqrt(alpha) * p * res"
    ),
    "lerp and addcmul": Case(1, "x; w; res; g; alpha", "torch.lerp(res, x @ w.T, alpha).addcmul(res, g, value=2)"),
    "scalar made a tensor": Case(1, "x; w; alpha", "torch.min(x @ w.T, torch.tensor(alpha, device=x.device)) - alpha"),
    "zero-dimensional input": Case(1, "x; w; s: fp32[]", "(x @ w.T * s.exp()).to(x.dtype)"),
    "in place": Case(1, "x; w; b; res", "z = x @ w.T\nz += b\nz.view(-1).relu_().mul_(2)\nreturn z.sub_(res)"),
    "masks": Case(
        1,
        "x; w; keep: bool[M, N]; live: bool[M]",
        "torch.where(live[:, None], (x @ w.T).masked_fill(~keep, -3.0), 0) * keep",
    ),
    "assignment through a mask": Case(1, "x; w", "z = x @ w.T\nz[z < 0] = 0.5\nreturn z"),
    "causal mask": Case(1, "x; w", "torch.tril(x @ w.T, 1)"),
    "statistic of an input": Case(2, "x; w", "z = x @ w.T\nreturn z.relu(), (x > 0).float().mean(1)[:, None] * z"),
    "modulation by sequence": Case(1, "xs; w; s: bf16[B, N]; p: bf16[T, N]", "xs @ w.T * (1 + s[:, None]) + p"),
    "modulation from a small product": Case(
        2, "xs; w; c: bf16[B, K]; w2", "xs @ w.T * (1 + F.silu(c) @ w2.T)[:, None]"
    ),
    "condition as an output": Case(1, "x; w", "z = x @ w.T\nreturn z.relu(), z > 0, (z > 0).sum(1)"),
    "branch on a zero": Case(1, "x; w; cap: 0.0", "z = x @ w.T\nreturn torch.tanh(z / cap) * cap if cap else z"),
    "write to a slice": Case(1, "x; w: bf16[2*H, K]", "z = x @ w.T\nz[:, : len(w) // 2] *= 0.5\nreturn z"),
    "no product": Case(1, "res; y: bf16[M, N]; b", "F.silu(res + b) * y"),
    "vectors only": Case(0, "b; g", "(b * g).float().sum(), torch.tanh(b)"),
    "outer product": Case(1, "r; g", "torch.outer(r, g.float())"),
    "input named like a primitive": Case(1, "x; w; tile: bf16[M, N]; store: bf16[N]", "x @ w.T + tile * store"),
    "embedding added": Case(
        1, 'x; w; e: bf16[V, N]; ids: {type: "int64[M]", values: {below: V}}', "x @ w.T + F.embedding(ids, e)"
    ),
}

GATES = {
    "chunks of one weight": Case(
        1, f"x; w: {weight('2*H, K')}; b: bf16[2*H]", "a, c = F.linear(x, w, b).chunk(2, -1)\nreturn F.gelu(a) * c"
    ),
    "chunks that are also returned": Case(
        1, f"xs; w: {weight('2*H, K')}", "z = xs @ w.T\na, c = z.chunk(2, -1)\nreturn z, F.silu(a) * c"
    ),
    "interleaved columns": Case(1, f"x; w: {weight('2*H, K')}", "z = x @ w.T\nreturn F.silu(z[:, ::2]) * z[:, 1::2]"),
    "pairs by unbind": Case(
        1, f"x; w: {weight('2*H, K')}", "a, c = (x @ w.T).unflatten(-1, (-1, 2)).unbind(-1)\nreturn a.sigmoid() * c"
    ),
    "gate with no product": Case(1, "y: bf16[M, 2*H]", "a, c = y.chunk(2, -1)\nreturn F.silu(a) * c"),
    "gradients side by side": Case(
        1,
        "x; w; y: bf16[M, 2*N]",
        "a, c = y.chunk(2, -1)\nd = x @ w.T\nreturn torch.cat([d * c * a.sigmoid(), d * F.silu(a)], -1)",
    ),
    "q, k and v of one product": Case(
        1,
        f"xs; w: {weight('3*Hq*Dh, K')}",
        "q, k, v = (xs @ w.T).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)\nreturn q * 0.125, k, v",
    ),
    "four gates of two products": Case(
        1,
        "x; h: bf16[M, H]; c: bf16[M, H]; w: bf16[4*H, K]; u: bf16[4*H, H]",
        "i, f, g, o = (x @ w.T + h @ u.T).chunk(4, 1)\nc = f.sigmoid() * c + i.sigmoid() * g.tanh()\n"
        "return o.sigmoid() * c.tanh(), c",
    ),
    "largest of a stack": Case(1, "x; w; w2", "torch.stack([x @ w.T, x @ w2.T]).amax(0)"),
    "unequal slices": Case(1, f"x; w: {weight('N+2*H, K')}; b", "(x @ w.T).split([len(b), len(w) - len(b)], -1)"),
}

HEADS = "q = (x @ wq.T).view(len(x), -1, 64)\n"
ROPE = {
    "rotate_half with whole tables": Case(
        1,
        "xs; wq; cos: bf16[T, Dh]; sin: bf16[T, Dh]",
        "q = (xs @ wq.T).unflatten(-1, (-1, 64)).transpose(1, 2)\nreturn q * cos + rotate_half(q) * sin",
    ),
    "rotate_half with doubled tables": Case(
        1,
        "x; wq; cos; sin",
        HEADS + "c, s = torch.cat([cos, cos], -1)[:, None], sin.repeat(1, 2)[:, None]\n"
        "return (q * c + rotate_half(q) * s).flatten(1).to(x.dtype)",
    ),
    "pairs with repeated tables": Case(
        1,
        "x; wq; cos; sin",
        HEADS + "c, s = (t.repeat_interleave(2, -1)[:, None] for t in (cos, sin))\n"
        "return q * c + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * s",
    ),
    "complex numbers": Case(
        1,
        "x; wq; cos; sin",
        HEADS + "z = torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2))\n"
        "return torch.view_as_real(z * torch.complex(cos, sin)[:, None]).flatten(1).type_as(x)",
    ),
    "written into an empty tensor": Case(
        1,
        "x; wq; cos; sin",
        HEADS + "out, c, s = torch.empty_like(q), cos[:, None], sin[:, None]\n"
        "out[..., 0::2] = q[..., 0::2] * c - q[..., 1::2] * s\n"
        "out[..., 1::2] = q[..., 1::2] * c + q[..., 0::2] * s\nreturn out",
    ),
    "tables indexed by position": Case(
        1,
        'x; wq; cos: fp32[L, Dh/2]; sin: fp32[L, Dh/2]; at: {type: "int64[M]", values: {below: L}}',
        HEADS + "a, b = q.chunk(2, -1)\nc, s = cos[at][:, None], sin[at].unsqueeze(1)\n"
        "return torch.cat([a * c - b * s, b * c + a * s], -1).to(x.dtype)",
    ),
    "angles computed in the reference": Case(
        1,
        "xs; wq; theta: 10000.0",
        "q = (xs @ wq.T).unflatten(-1, (-1, 64))\n"
        "angles = torch.outer(torch.arange(xs.shape[1]), 1 / theta ** (torch.arange(0, 64, 2).float() / 64))\n"
        "angles = torch.cat([angles, angles], -1)[:, None]\n"
        "return (q * angles.cos() + rotate_half(q) * angles.sin()).to(xs.dtype)",
    ),
    "part of each head": Case(
        1,
        "x; wq; cos: fp32[M, 16]; sin: fp32[M, 16]",
        HEADS
        + "a = q[..., :16]\nreturn torch.cat([a * cos[:, None] + rotate_half(a) * sin[:, None], q[..., 16:]], -1)",
    ),
    "rotation with no product": Case(
        1, "q: bf16[B, Hq, T, Dh]; cos: bf16[T, Dh]; sin: bf16[T, Dh]", "q * cos + rotate_half(q) * sin"
    ),
    "grouped queries from one weight": Case(
        2,
        f"x; w: {weight('(Hq+2*Hk)*Dh, K')}; cos: bf16[M, 1, Dh]; sin: bf16[M, 1, Dh]",
        "q, k, v = (x @ w.T).view(len(x), -1, 64).split([4, 2, 2], 1)\n"
        "return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin, v",
    ),
}

Z = "z = F.linear(x, w, b)\n"
NORMS = {
    "rms norm of a product": Case(1, "x; w; g; eps", "F.rms_norm(x @ w.T, g.shape, g, eps)"),
    "rms norm spelt out between products": Case(
        2,
        "xs; w; g; down; eps",
        "h = (xs @ w.T).float()\nn = h / torch.sqrt(h.pow(2).sum(-1, keepdim=True) / h.shape[-1] + eps)\n"
        "return (n.to(xs.dtype) * (1 + g)) @ down.T",
    ),
    "rms norm before a product": Case(2, "x; gk; w", "F.rms_norm(x, gk.shape, gk) @ w.T"),
    "two norms between products": Case(
        2, "x; w; g; res; down", "h = res + F.rms_norm(x @ w.T, g.shape, g)\nreturn F.rms_norm(h, g.shape, g) @ down.T"
    ),
    "head width that the task leaves out": Case(1, "x; w", "F.normalize((x @ w.T).view(len(x), -1, 48), dim=-1)"),
    "layer norm": Case(1, "x; w; b; g; res", Z + "return F.gelu(F.layer_norm(z + res, g.shape, g, b))"),
    "layer norm spelt out": Case(
        1, "x; w; b; eps", Z + "d = z - z.mean(-1, keepdim=True)\nreturn d * (d.pow(2).mean(-1, True) + eps).rsqrt()"
    ),
    "layer norm before a product": Case(2, "x; w; b; g; down", Z + "return F.layer_norm(z, g.shape, g, b) @ down.T"),
    "wide layer norm before a product": Case(
        3,
        f"x; w: {weight('V, K')}; g: bf16[V]; b: bf16[V]; down: {weight('K, V')}",
        Z + "return F.layer_norm(z, g.shape, g, b) @ down.T",
    ),
    "standard deviation": Case(1, "x; w; b", Z + "return (z - z.mean(1, True)) / z.std(1, keepdim=True)"),
    "normalize": Case(1, "x; w", "F.normalize(x @ w.T, dim=-1)"),
    "cosine similarity": Case(1, "x; w; res", "F.cosine_similarity(x @ w.T, res)"),
    "cosine logits": Case(3, "x; w; alpha", "F.normalize(x) @ F.normalize(w).T / alpha"),
    "norm of each head": Case(1, "x; wq; g: bf16[Dh]; eps", HEADS + "return F.rms_norm(q, (64,), g, eps)"),
    "as many heads as their width": Case(
        1, f"x; w: {weight('E*E, K')}; g: bf16[E]", "F.layer_norm((x @ w.T).view(-1, 8, 8), (8,), g)"
    ),
    "narrow groups": Case(1, "x; w; b; g", Z + "return F.group_norm(z, len(w) // 24, g, b).relu()", groups_of(24)),
    "wide groups": Case(2, "x; w; b; g", Z + "return F.group_norm(z, 2, g, b)", groups_of(2)),
    "groups counted by an argument": Case(1, "x; w; b; n: 32", Z + "return F.group_norm(z, n)", groups_of(32)),
    "group norm then an outer sum": Case(
        2,
        "x; w; b; c: bf16[1, N, 1, 1]",
        Z + "return F.group_norm(z, len(w) // 16).min(1, keepdim=True)[0] + c",
        groups_of(16),
    ),
    "batch norm": Case(2, "x; w; b; g", Z + "return F.batch_norm(z, None, None, g, b, True).sigmoid()"),
    "batch norm then softmax": Case(
        2, "x; w; b; g", Z + "return (F.batch_norm(z, None, None, g, b, True) * 2).softmax(1)"
    ),
    "batch norm in evaluation": Case(
        1, 'x; w; b; g; v: {type: "bf16[N]", values: positive}', Z + "return F.batch_norm(z, b, v, g, b)"
    ),
    "batch norm over sequences": Case(2, "xs; w", "F.batch_norm((xs @ w.T).mT, None, None, training=True).mT"),
    "instance norm": Case(1, "x; w; b; res", Z + "return (F.instance_norm(z[:, None, None])[:, 0, 0] + res) * res"),
    "instance norm over sequences": Case(3, "xs; w", "F.instance_norm((xs @ w.T).mT)"),
    "norm of two dimensions": Case(3, "xs; w", "z = xs @ w.T\nreturn F.layer_norm(z, z.shape[1:])"),
    "norm with no product": Case(1, "res; y: bf16[M, N]; g", "h = res + y\nreturn h, F.rms_norm(h, g.shape, g)"),
    "scale by the largest": Case(1, "x; w", "z = x @ w.T\ns = z.abs().amax(-1, True) / 127\nreturn z / s, s.float()"),
}

REDUCTIONS = {
    "softmax": Case(1, "x; w; alpha", "F.softmax(x @ w.T / alpha, -1)"),
    "softmax too wide for the chip": Case(2, f"x; w: {weight('V, K')}", "F.softmax(x @ w.T, -1)"),
    "softmax spelt out": Case(1, "x; w; b", Z + "e = (z - z.max(1, True).values).exp()\nreturn e / e.sum(1, True)"),
    "softmax of columns": Case(2, "x; w", "F.log_softmax(x @ w.T, 0)"),
    "softmax over a fixed width": Case(1, f"x; w: {weight('E, K')}", "(x @ w.T).float().softmax(-1)"),
    "softmax over one element": Case(
        1, "x; w; b", Z + "m = z.amax(1, True)\nreturn m.softmax(1) * m.logsumexp(1, True)"
    ),
    "largest probability": Case(1, "x; w", "(x @ w.T).softmax(-1).amax(-1)"),
    "entropy": Case(1, "x; w", "p = (x @ w.T).log_softmax(-1)\nreturn -(p.exp() * p).sum(-1)"),
    "logsumexp spelt out": Case(1, "x; w; b", Z + "m = z.amax(1)\nreturn m + (z - m[:, None]).exp().sum(1).log()"),
    "attention": Case(
        2,
        "q: bf16[B, Hq, T, Dh]; k: bf16[B, Hq, T, Dh]; v: bf16[B, Hq, T, Dh]",
        "F.scaled_dot_product_attention(q, k, v, is_causal=True)",
    ),
    "attention with heads of any width": Case(
        2, "q: bf16[B, T, K]; k: bf16[B, S, K]; v: bf16[B, S, K]", "F.scaled_dot_product_attention(q, k, v)"
    ),
    "distances": Case(3, "p: fp32[M, K]; c: fp32[N, K]", "torch.cdist(p, c)"),
    **{
        f"cross entropy, {how}": Case(
            1, "x; w; padded", f"F.cross_entropy((x @ w.T).float(), padded, reduction='{how}')"
        )
        for how in ("none", "mean", "sum")
    },
    "label smoothing": Case(1, "x; w; padded; alpha", "F.cross_entropy(x @ w.T, padded, label_smoothing=alpha)"),
    "class weights": Case(
        1, 'x; w; padded; c: {type: "bf16[N]", values: positive}', "F.cross_entropy(x @ w.T, padded, c)"
    ),
    "another ignored label": Case(1, "x; w; labels", "F.cross_entropy(x @ w.T, labels, ignore_index=0)"),
    "shifted labels": Case(
        1,
        'xs; w; ids: {type: "int64[B, T]", values: {below: N, ignore: -100}}',
        "F.cross_entropy((xs @ w.T)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())",
    ),
    "classes in the middle": Case(
        1,
        'xs; w; ids: {type: "int64[B, T]", values: {below: N}}',
        "F.cross_entropy((xs @ w.T).mT, ids, reduction='none')",
    ),
    "log-probabilities of labels": Case(1, "x; w; labels", "(x @ w.T).log_softmax(-1).gather(1, labels[:, None])"),
    "labels by arange": Case(1, "x; w; labels", "(x @ w.T).softmax(-1)[torch.arange(len(x)), labels]"),
    "gradient of the logits": Case(1, "x; w; labels", "(x @ w.T).softmax(-1) - F.one_hot(labels, len(w)).to(x.dtype)"),
    "contrastive loss": Case(
        1,
        "x; y: bf16[M, K]; alpha",
        "z, own = x @ y.T / alpha, torch.arange(len(x))\nreturn F.cross_entropy(z, own) + F.cross_entropy(z.T, own)",
    ),
    "diagonal": Case(1, "x; y: bf16[M, K]", "z = x @ y.T\nreturn z.logsumexp(1) - z.diagonal()"),
    "diagonal masked out": Case(1, "x", "(x @ x.T).masked_fill(torch.eye(len(x), dtype=torch.bool), -9).logsumexp(1)"),
    "distance from the identity": Case(1, "x", "(x.T @ x - torch.eye(x.shape[1])).square().sum()"),
    "soft labels": Case(1, "x; w; res", "F.cross_entropy(x @ w.T, res.sigmoid())"),
    "padded pool": Case(3, "x; w", "F.avg_pool1d((x @ w.T)[:, None], 3, 1, 1)"),
    "squared error": Case(1, "x; w; res", "F.mse_loss(x @ w.T, res)"),
    "binary cross entropy": Case(1, "x; w; res", "F.binary_cross_entropy_with_logits(x @ w.T, res.sigmoid())"),
    "divergence": Case(
        1, "x; w; w2", "F.kl_div((x @ w.T).log_softmax(1), (x @ w2.T).softmax(1), reduction='batchmean')"
    ),
    "rows, columns and all": Case(1, "x; w; b", Z + "return z, z.amin(1), z.sum(0), z.max(), z.var(0), z.std()"),
    "mean over a sequence": Case(1, "xs; w", "F.gelu(xs @ w.T).mean(1)"),
    "pooling by a masked softmax": Case(
        3,
        "xs; w; g; live: bool[B, T]",
        "s = ((xs @ w.T).tanh() @ g).masked_fill(~live, -1e4).softmax(1)\nreturn (xs * s[..., None]).sum(1)",
    ),
    "product of a mean": Case(2, "xs; w", "F.relu(xs.mean(1) @ w.T)"),
    "sum over batch and sequence": Case(1, "xs; w", "z = F.relu(xs @ w.T)\nreturn z, z.sum((0, 1))"),
    "sum over heads": Case(1, "x; wq", HEADS + "return q, q.relu().sum(1)"),
    "max pool then sum": Case(1, "x; w; b", Z + "return F.max_pool1d(z[:, None], 2)[:, 0].sum(1) * 0.5", groups_of(2)),
    "average pool": Case(1, "x; w; b", Z + "return F.gelu(F.avg_pool1d(z[:, None], 16)).squeeze(1)", groups_of(16)),
    "pool that drops a remainder": Case(1, "x; w; b", Z + "return F.avg_pool1d(z[:, None], 4)[:, 0].amax(1)"),
    "overlapping pool": Case(2, "x; w; b", Z + "return F.max_pool1d(z[:, None], 3, 2)"),
    "adaptive pool": Case(1, "x; w; b", Z + "return F.adaptive_avg_pool1d(z.relu()[:, None], 1)"),
    "statistic added to an input": Case(
        2, "x; w; b", Z + "return F.gelu(z.relu().mean(1, True).logsumexp(1, True)) + x"
    ),
}

ST = "s, t = x @ w.T / alpha, y @ v.T / alpha\n"
TWO_HEADS = f"x; w; y: bf16[M, H]; v: {weight('N, H')}; alpha"
EXPECTATIONS = {
    "entropy from the logits": Case(1, "xs; w", "z = xs @ w.T\nreturn z.logsumexp(-1) - (z.softmax(-1) * z).sum(-1)"),
    "entropy by entr": Case(1, "x; w; b", Z + "return torch.special.entr(z.softmax(1)).sum(1).mean()"),
    "entropy of columns by xlogy": Case(1, "x; w", "p = (x @ w.T).softmax(0)\nreturn -torch.xlogy(p, p).sum(0)"),
    "reverse divergence of live rows": Case(
        1,
        TWO_HEADS + "; live: bool[M]",
        ST + "each = F.kl_div(t.log_softmax(1), s.log_softmax(1), log_target=True, reduction='none')\n"
        "return (each * live[:, None]).mean()",
    ),
    "symmetric divergence": Case(
        1, TWO_HEADS, ST + "return ((s.softmax(1) - t.softmax(1)) * (s.log_softmax(1) - t.log_softmax(1))).sum(1)"
    ),
    "labels from a teacher": Case(1, TWO_HEADS, ST + "return F.cross_entropy(s, t.softmax(1))"),
    "divergence over some classes": Case(
        1,
        TWO_HEADS + "; left_out: bool[N]",
        ST + "return (t.softmax(1) * s.log_softmax(1)).masked_fill(left_out, 0).sum(1)",
    ),
    "entropy over some classes": Case(
        1,
        f"x; w: {weight('V, K')}; left_out: bool[V]",
        "torch.special.entr((x @ w.T).masked_fill(left_out, -1e9).softmax(1)).sum(1)",
    ),
    "expected value": Case(1, "x; w; g", "(x @ w.T).softmax(-1) @ g"),
    "masked softmax": Case(1, "x; w; keep: bool[M, N]", "(x @ w.T).masked_fill(~keep, -1e9).softmax(-1)"),
}

RANKS = {
    "argmax": Case(1, "xs; w", "(xs @ w.T).argmax(-1)"),
    "least of each column, and where": Case(1, "x; w; b", Z + "return z.min(0)"),
    "likeliest class and its probability": Case(1, "x; w", "(x @ w.T).softmax(-1).max(-1, keepdim=True)"),
    "log-probability of the argmax": Case(
        1, "x; w", "z = x @ w.T\nbest = z.argmax(1, True)\nreturn best, z.log_softmax(1).gather(1, best)"
    ),
    "argmax of each head": Case(1, "x; wq", HEADS + "return q.argmax(-1)"),
    "argmax of a whole transpose": Case(2, "x; w", "(x @ w.T).T.argmax()"),
    "accuracy": Case(1, "x; w; labels", "((x @ w.T).argmax(1) == labels).float().mean()"),
    "nearest row": Case(2, "x; w", "w[(x @ w.T).argmax(1)]"),
    "top of a softmax": Case(1, "x; w", "(x @ w.T).float().softmax(-1).topk(4)"),
    "least few of each column": Case(1, "x; w; k: 6", "(x @ w.T).topk(k, 0, largest=False).values"),
    "router that renormalizes": Case(
        2, "x; w", "gates, ids = (x @ w.T).float().softmax(-1).topk(8)\nreturn gates / gates.sum(-1, True), ids"
    ),
    "router that gathers": Case(
        1, "x; w", "z = x @ w.T\nids = z.topk(2).indices\nreturn z.sigmoid().gather(1, ids), ids"
    ),
    "router with a bias": Case(
        2, "x; w; b", "s = (x @ w.T).sigmoid()\nids = (s + b).topk(3).indices\nreturn s.gather(1, ids), ids"
    ),
    "router with dense gates": Case(
        2, "x; w", "z = x @ w.T\ntop, ids = z.topk(2)\nreturn torch.zeros_like(z).scatter(1, ids, top.sigmoid())"
    ),
}

RAGGED = {
    "ragged max pool": Case(1, "x; w; b", Z + "return F.max_pool1d(z[:, None], 4, ceil_mode=True)"),
    "ragged average pool": Case(1, "x; w; b", Z + "return F.avg_pool1d(z[:, None], 16, ceil_mode=True)"),
    "ragged scales, with the padding sliced off": Case(
        1,
        "x; w",
        "z = F.pad(x @ w.T, (0, -len(w) % 32)).view(len(x), -1, 32)\nscale = z.abs().amax(-1, True) + 1\n"
        "return (z / scale).flatten(1)[:, : len(w)], scale",
    ),
    "ragged norms with no product": Case(
        1,
        "res",
        "n = res.shape[1]\npadded = F.pad(res, (0, (n + 63) // 64 * 64 - n))\n"
        "return padded.unflatten(1, (-1, 64)).square().mean(-1).sqrt()",
    ),
    "ragged groups wider than a tile": Case(
        2,
        "x; w",
        "z, extra = x @ w.T, (500 - len(w) % 500) % 500\n"
        "lse = F.pad(z, (0, extra), value=-math.inf).unflatten(1, (-1, 500)).logsumexp(-1)\n"
        "return z / lse.repeat_interleave(500, 1)[:, : len(w)]",
    ),
    "ragged groups padded where it counts": Case(
        3, "x; w", "F.pad(x @ w.T - 9, (0, -len(w) % 32)).unflatten(1, (-1, 32)).amax(-1)"
    ),
    "ragged groups padded only if need be": Case(
        1,
        "x; w",
        "z = (x @ w.T).relu()\nif extra := -len(w) % 32:\n    z = F.pad(z, (0, extra))\n"
        "return z.view(len(x), -1, 32).sum(-1)",
    ),
}

DROPOUT = {
    "two dropouts": Case(
        2, "xs; w; down; p; seed", "xs + dropout(dropout(F.gelu(xs @ w.T), p, seed) @ down.T, 0.25, seed + 1)"
    ),
    "dropout of a transpose": Case(1, "x; w; p; seed", "dropout((x @ w.T).T, p, seed)"),
    "halves of a dropout": Case(2, "x; w: bf16[2*H, K]; p; seed", "F.glu(dropout(x @ w.T, p, seed))"),
}

BACKWARD = {
    "linear layer": Case(3, "x; w; b", "F.linear(x, w, b)", "gradients: [x, w, b]"),
    "gated layer": Case(
        2, "x; w; w2", "a, c = x @ w.T, x @ w2.T\nreturn F.silu(a) * c, a, c", "gradients: [x]\nsaved: [1, 2]"
    ),
    "rms norm": Case(1, "res; g; eps", "F.rms_norm(res, g.shape, g, eps)", "gradients: [res, g]"),
    "layer norm": Case(1, "res; g; b", "F.layer_norm(res, g.shape, g, b)", "gradients: [res, g, b]"),
    "rotation": Case(
        2,
        "x; wq; cos: bf16[M, 1, Dh]; sin: bf16[M, 1, Dh]",
        HEADS + "return q * cos + rotate_half(q) * sin",
        "gradients: [x]",
    ),
    "cross entropy": Case(3, "x; w; padded", "F.cross_entropy(x @ w.T, padded)", "gradients: [x, w]"),
}

CASES = PRODUCTS | MAPS | GATES | ROPE | NORMS | REDUCTIONS | EXPECTATIONS | RANKS | RAGGED | DROPOUT
CASES |= {f"backward of {n}": c for n, c in BACKWARD.items()}
