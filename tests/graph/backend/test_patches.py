import pytest
import torch
import torch.nn.functional as F
from torch._functorch._aot_autograd.autograd_cache import check_node_safe

from coda_agent.graph.backend.patches import multiply_patches

CUTTING = {
    "images, with a remainder": ((2, 3, 9, 14), (8, 3, 4, 2), {"stride": (4, 2)}),
    "one image": ((3, 8, 8), (8, 3, 4, 4), {"stride": 4, "padding": "valid"}),
    "videos": ((2, 3, 2, 4, 8), (8, 3, 2, 4, 4), {"stride": [2, 4, 4]}),
    "sound": ((2, 1, 12), (8, 1, 4), {"stride": (4,)}),
}
OTHERS = {
    "overlapping": ((2, 3, 8, 8), (8, 3, 4, 4), {"stride": (4, 2)}),
    "padded": ((2, 3, 8, 8), (8, 3, 4, 4), {"stride": 4, "padding": 1}),
    "dilated": ((2, 3, 8, 8), (8, 3, 2, 2), {"stride": 2, "dilation": 2}),
    "in groups": ((2, 6, 8, 8), (8, 3, 4, 4), {"stride": 4, "groups": 2}),
    "aligned": ((2, 8, 8, 8), (8, 8, 4, 4), {"stride": 4}),
}


def rewritten(function, *arguments):
    """Its result, and whether a convolution is left."""

    def backend(graph_module, _):
        multiply_patches(graph_module)
        for node in graph_module.graph.nodes:
            check_node_safe(node)  # or every process would compile the graph again
        codes.append(graph_module.code)
        return graph_module

    codes = []
    return torch.compile(function, backend=backend, fullgraph=True)(*arguments), "torch.conv" in codes[0]


@pytest.mark.parametrize("name", CUTTING | OTHERS)
def test_only_a_convolution_that_cuts_patches_becomes_a_product(name):
    x_shape, weight_shape, settings = (CUTTING | OTHERS)[name]
    convolve = (F.conv1d, F.conv2d, F.conv3d)[len(weight_shape) - 3]
    arguments = [torch.randint(-2, 3, shape).bfloat16().requires_grad_() for shape in (x_shape, weight_shape, (8,))]
    want = convolve(*arguments, **settings)
    got, left = rewritten(lambda *each: convolve(*each, **settings), *arguments)
    upstream = torch.randint_like(want, -2, 3)
    assert left == (name in OTHERS)
    assert got.stride() == want.stride()
    results = [(each, *torch.autograd.grad(each, arguments, upstream)) for each in (got, want)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("autocast", [True, False])
def test_a_module_with_its_channels_last_keeps_its_strides_and_in_fp32_its_convolution(autocast):
    module = torch.nn.Conv2d(3, 8, 4, 4, bias=False)
    x = torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", enabled=autocast):
        want, (got, left) = module(x), rewritten(module, x)
    assert left != autocast
    torch.testing.assert_close(got, want, check_stride=True)
