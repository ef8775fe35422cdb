"""Runs a function forward and backward, and compares the results with PyTorch's."""

import torch


def results(function, tensors, dtype=None, frozen=()):
    """The outputs, and each float tensor's gradient under a fixed random upstream, by name."""
    leaves = {
        name: t.detach().to(dtype or t.dtype).requires_grad_(name not in frozen) if t.is_floating_point() else t
        for name, t in tensors.items()
    }
    outputs = function(**leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(y.shape, generator=generator).bfloat16().to(y) for y in outputs]
    torch.autograd.backward(outputs, upstream)
    gradients = {f"d_{name}": leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}
    return {f"output {index}": y.detach() for index, y in enumerate(outputs)} | gradients


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm().clamp(min=1e-30)).item()


def assert_same(got, want, tolerance=2e-5):
    assert got.keys() == want.keys()
    for name in want:
        assert got[name].shape == want[name].shape, name
        assert error(got[name], want[name]) <= tolerance, name


def assert_as_accurate(ours, eager, exact):
    """No further from fp64 than 1.5 times eager PyTorch, and in eager's dtypes."""
    assert ours.keys() == exact.keys()
    for name in exact:
        assert error(ours[name], exact[name]) <= 1.5 * error(eager[name], exact[name]), name
        assert name.startswith("output") or ours[name].dtype == eager[name].dtype, name
