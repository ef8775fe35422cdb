"""One small layer, so that all these tests share its regions' searches and checks."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16


class Layer(nn.Module):
    def __init__(self, p=0.0, activation=torch.tanh, width=WIDTH):
        super().__init__()
        self.linear, self.p, self.activation = nn.Linear(width, width, bias=False), p, activation

    def forward(self, x):
        return x + F.dropout(self.activation(self.linear(x)), self.p, self.training)


def rows(count=8, width=WIDTH, **keywords):
    return torch.randn(count, width, **keywords).requires_grad_()


def step(run, model, x):
    """The output, and the gradients of the input and the parameters."""
    output = run(x)
    return output, *torch.autograd.grad(output.float().square().sum(), [x, *model.parameters()])


def assert_same_step(compiled, model, x, **tolerances):
    torch.testing.assert_close(step(compiled, model, x), step(model, model, x), **tolerances)


def graphs_compiled():
    return torch._dynamo.utils.counters["aot_autograd"]["total"]
