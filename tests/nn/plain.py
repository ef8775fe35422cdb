"""Models that know nothing of transformers."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.nn.models import VOCABULARY

WIDTH = 32


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.qkv, self.out, self.causal = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH), causal

    def forward(self, x):
        q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in self.qkv(x).split(WIDTH, -1))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU("tanh"), nn.Linear(2 * WIDTH, WIDTH))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.attn = nn.LayerNorm(WIDTH), Attention(True)
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), feed_forward()

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class NanoGPT(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        tables = {"wte": nn.Embedding(VOCABULARY, WIDTH), "wpe": nn.Embedding(16, WIDTH)}
        stack = {"h": nn.ModuleList(Block() for _ in range(depth)), "ln_f": nn.LayerNorm(WIDTH)}
        self.transformer, self.lm_head = nn.ModuleDict(tables | stack), nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, idx, targets=None):
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.shape[1], device=idx.device))
        for block in self.transformer.h:
            x = block(x)
        logits = self.lm_head(self.transformer.ln_f(x))
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1), ignore_index=-1)


class ModulatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attn, self.mlp = nn.LayerNorm(WIDTH, elementwise_affine=False), Attention(False), feed_forward()
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(WIDTH, 6 * WIDTH))

    def forward(self, x, condition):
        settings = self.modulation(condition).unsqueeze(1).chunk(6, -1)
        for branch, (shift, scale, gate) in ((self.attn, settings[:3]), (self.mlp, settings[3:])):
            x = x + gate * branch(self.norm(x) * (1 + scale) + shift)
        return x


class DiffusionTransformer(nn.Module):
    def __init__(self, depth=2):
        super().__init__()
        self.patches, self.time, self.last = nn.Conv2d(3, WIDTH, 2, 2), feed_forward(), nn.Linear(WIDTH, 12)
        self.blocks = nn.ModuleList(ModulatedBlock() for _ in range(depth))

    def forward(self, images, times):
        x = self.patches(images).flatten(2).transpose(1, 2)
        condition = self.time((times[:, None] * torch.arange(WIDTH, device=times.device)).cos())
        for block in self.blocks:
            x = block(x, condition)
        return self.last(x)
