"""Adapters: what the rewrite of Dynamo's graph keeps, and the programs that a layer with adapters becomes."""

import copy
import re

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from coda_agent.graph.backend import capture, inductor, rival
from coda_agent.graph.backend.adapters import join_adapters
from coda_agent.graph.regions import cut, programs
from coda_agent.graph.regions.kinds import PRODUCTS, name_of, tensors_of
from tests.graph.saving.layers import rms_norm
from tests.graph.saving.test_plans import errors, fused

WIDTH, HIDDEN = 96, 160


class Gated(nn.Module):
    def __init__(self, linear=lambda inputs, outputs: nn.Linear(inputs, outputs, bias=False)):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH) + 0.5)
        self.gate, self.up, self.down = linear(WIDTH, HIDDEN), linear(WIDTH, HIDDEN), linear(HIDDEN, WIDTH)

    def forward(self, x):
        normed = rms_norm(x, self.gain)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def lora(**settings):
    defaults = {"r": 8, "lora_alpha": 4, "target_modules": ["gate", "up", "down"], "init_lora_weights": False}
    return peft.LoraConfig(**defaults | settings)


def adapted(model, *configs):
    model = peft.get_peft_model(model, configs[0])
    for at, config in enumerate(configs[1:]):
        model.add_adapter(f"other{at}", config)
    model.base_model.set_adapter(list(model.peft_config))
    return model.get_base_model()


def step(run, model, x, seed=0):
    """The output, and the gradients of the input and of what trains."""
    torch.manual_seed(seed)
    output = run(x)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(output.dtype)
    return output, *torch.autograd.grad(output, [x, *(p for p in model.parameters() if p.requires_grad)], upstream)


def rewritten(function, products):
    """With only the rewrite of Dynamo's graph. `products` gets the linear maps that are in the result."""

    def backend(graph_module, _):
        join_adapters(graph_module)
        graphs = [module.graph for module in graph_module.modules() if hasattr(module, "graph")]
        products.extend(node for graph in graphs for node in graph.nodes if name_of(node) in ("linear", "matmul"))
        for node in graph_module.graph.nodes if len(graphs) == 1 else ():
            check_node_safe(node)  # or every process would compile the graph again
        return graph_module

    return torch.compile(function, backend=backend)


# Each has the count of linear maps that are left. With one adapter on each, there are 9 to begin with.
KINDS = {
    "plain": (8, [lora()]),
    "rsLoRA at an odd rank": (8, [lora(r=3, use_rslora=True)]),
    "rank 1, and no scale": (8, [lora(r=1, lora_alpha=1)]),
    "ranks that differ": (8, [lora(rank_pattern={"up": 12}, alpha_pattern={"up": 6})]),
    "scales that differ": (9, [lora(rank_pattern={"up": 12})]),
    "too many ranks to stack": (9, [lora(r=40)]),
    "a bias": (8, [lora(lora_bias=True)]),
    "dropout": (9, [lora(lora_dropout=0.25)]),
    "two adapters": (9, [lora(), lora(r=4, lora_alpha=2, target_modules=["up"])]),
    "DoRA": (None, [lora(use_dora=True)]),
    "IA3": (3, [peft.IA3Config(target_modules=["up", "down"], feedforward_modules=["down"], init_ia3_weights=False)]),
}


@pytest.mark.filterwarnings("ignore:`lora_bias")
@pytest.mark.parametrize("kind", KINDS)
def test_the_rewrite_changes_no_result_and_adapters_of_one_input_share_a_product(kind):
    (count, configs), products = KINDS[kind], []
    model, x = adapted(Gated(), *configs).double(), torch.randn(2, 5, WIDTH, dtype=torch.float64, requires_grad=True)
    torch.testing.assert_close(step(rewritten(model, products), model, x), step(model, model, x))
    assert count in (None, len(products))


def _written_in_place(x, w, a, b):
    x = x.clone()
    before = x @ a.detach() @ b + 1
    return before * (x.add_(1) @ w + x @ a.detach() @ b + a.sum())


def _partly_without_gradients(x, w, a, b):
    with torch.no_grad():
        fixed = x @ w + x @ a @ b
    return fixed * (x @ w + x @ a @ b)


def _masked_partly_without_gradients(x, w, a, b):
    with torch.no_grad():
        fixed = x @ w + F.dropout(x, 1e-12, True, False) @ a @ b
    return fixed * (x @ w + F.dropout(x, 1e-12, True, False) @ a @ b)


def _behind_one_mask(x, w, a, b):
    masked = F.dropout(x, 1e-12, True, False)
    return (x @ w + masked @ a @ b) * (masked @ a @ b + 1)


def _scaled_in_another_order(x, w, a, b):
    first, second = x @ a @ b, x @ a @ b.cos()
    return (x @ w + second * 2) * (first * 2 + 1)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, w, a, b: (x @ w + 2 * (x @ a @ b)) * (x @ a @ b * 2 + 1), 4),
        (lambda x, w, a, b: checkpoint(lambda: (x @ w + x @ a @ b) * (x @ a @ b + 1), use_reentrant=False), 4),
        (lambda x, w, a, b: (x @ w + x @ a @ b) * (x @ a.sin() @ b + 1), 5),
        (lambda x, w, a, b: x @ w + x @ a @ b * w[0], 3),
        (_written_in_place, 5),
        (_partly_without_gradients, 6),
        (_masked_partly_without_gradients, 6),
        (_behind_one_mask, 4),
        (_scaled_in_another_order, 4),
    ],
    ids=["matmul", "checkpoint", "later weight", "vector", "written", "no_grad", "and masked", "one mask", "reordered"],
)
def test_an_adapter_is_known_by_its_form_and_moves_only_where_it_may(function, count):
    shapes, products = [(5, 24), (24, 32), (24, 4), (4, 32)], []
    arguments = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    results = [each(*arguments) for each in (rewritten(function, products), function)]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), arguments)) for y in results))
    assert len(products) == count


def test_a_scale_that_changes_between_calls_is_followed():
    model, x = adapted(Gated(), lora()).double(), torch.randn(5, WIDTH, dtype=torch.float64, requires_grad=True)
    run = rewritten(model, [])
    for scale in (0.5, 1.0, 3.0):
        model.gate.scaling["default"] = model.up.scaling["default"] = scale
        torch.testing.assert_close(step(run, model, x), step(model, model, x))


def test_an_fp32_adapter_of_an_exact_input_keeps_all_its_digits():
    model = adapted(nn.Sequential(nn.Linear(WIDTH, HIDDEN)).bfloat16(), lora(target_modules=["0"]))
    x = torch.randn(5, WIDTH, dtype=torch.bfloat16, requires_grad=True)
    gradients = step(rewritten(model, []), model, x)[2:]
    assert {each.dtype for each in gradients} == {torch.float32}
    torch.testing.assert_close(gradients, step(model, model, x)[2:])


def _widened_and_written(x, w, a, b):
    wide = x.float()
    wide.mul_(2)
    return x.float() @ w + F.dropout(wide, 1e-12, True, False) @ a @ b


@pytest.mark.parametrize(
    "function",
    [
        _widened_and_written,
        lambda x, w, a, b: (x.float() @ w + x.float() @ a @ b).bfloat16().sin(),
        lambda x, w, a, b: (x.float() @ a @ b + w[0].bfloat16()).bfloat16().sin(),
    ],
    ids=["written after its cast", "beside an fp32 layer", "beside a bias"],
)
def test_what_a_bf16_model_computes_in_fp32_on_purpose_keeps_its_value(function):
    x, *weights = [torch.randn(shape, requires_grad=True) for shape in [(5, 24), (24, 32), (24, 4), (4, 32)]]
    results = [each(x.bfloat16(), *weights) for each in (rewritten(function, []), function)]
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), weights)) for y in results))


def by_meaning(model, sources):
    """Through the back end, with each region run as its program's meaning, which rounds where a kernel does."""

    def visit(graphs):
        for graph in graphs.values():
            fused(None, sources).visit(graph)

    def backend(graph_module, inputs):
        return inductor.compile_with(graph_module, inputs, visit, "", {}, capture._uncompiled)

    return torch.compile(model, backend=backend, fullgraph=True)


def sums_in(source):
    """For each accumulator of several terms, how many it has."""
    headers = re.findall(r"with gemm\((.*?)\) as", re.sub(r"\[.*?\]", "", source), re.DOTALL)
    return sorted(count for header in headers for each in header.split(",") if (count := each.count("@")) > 1)


@pytest.mark.filterwarnings("ignore:`lora_bias")
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_fp32_adapters_of_an_odd_rank_are_as_exact_as_eager_and_under_autocast_are_terms_of_sums(autocast):
    model, sources = adapted(Gated().bfloat16(), lora(r=5, lora_alpha=16, use_rslora=True, lora_bias=True)), []
    for weight in (p.data for p in model.parameters() if p.requires_grad):  # PEFT's first values are exact in bf16
        weight *= 1 + torch.randn_like(weight) / 64
    x, wide = torch.randn(3, 20, WIDTH).bfloat16().requires_grad_(), copy.deepcopy(model).double()
    found, eager = (
        step(torch.autocast("cpu", enabled=autocast)(run), model, x) for run in (by_meaning(model, sources), model)
    )
    exact = step(wide, wide, x.double())
    assert [each.dtype for each in found] == [each.dtype for each in eager]
    assert (errors(found, exact) <= 1.5 * errors(eager, exact)).all()
    assert not autocast or list(map(sums_in, sources)) == [[2, 2, 2], [2, 2, 3]]


def test_an_adapter_stays_in_its_layers_region_once_its_scale_is_a_variable():
    model, sources = adapted(Gated(), lora(target_modules=["down"])), []
    run, x = by_meaning(model, sources), torch.randn(8, WIDTH, requires_grad=True)
    for scale in (0.5, 2.0):
        model.down.scaling["default"] = scale
        assert (errors(step(run, model, x), step(model, model, x)) < 1e-5).all()
    fixed, variable = ([text.count("def kernel") for text in passes] for passes in (sources[:2], sources[2:]))
    assert variable == fixed


def test_with_dropout_no_layers_product_has_an_accumulator_for_its_adapter():
    base = Gated(lambda inputs, outputs: Conv1D(outputs, inputs)).bfloat16()
    model, sources = adapted(base, lora(lora_dropout=0.1, fan_in_fan_out=True)).bfloat16(), []
    by_meaning(model, sources)(torch.randn(8, WIDTH).bfloat16().requires_grad_())
    assert list(map(sums_in, sources)) == [[2, 2, 2], [2]]
    assert sources[1].count(") as (") == 1  # the block that adds the two masked parts of the norm's gradient


def test_with_dropout_both_passes_have_the_same_masks():
    model = adapted(Gated(), lora(lora_dropout=0.5, lora_alpha=32, target_modules=["gate", "up"]))
    run, x = by_meaning(model, []), torch.randn(8, WIDTH, requires_grad=True)
    _, *gradients = step(run, model, x)
    upstream = torch.randn(x.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    for tensor, gradient in zip([x, *(p for p in model.parameters() if p.requires_grad)], gradients, strict=True):
        start, sides = tensor.detach().clone(), []
        for side in (0.01, -0.01):
            tensor.data = start + side * gradient / gradient.norm()
            sides.append((step(run, model, x)[0].double() * upstream).sum().item())
        tensor.data = start
        assert (sides[0] - sides[1]) / 0.02 == pytest.approx(gradient.norm().item(), rel=0.01)


def llama_layer(config):
    """Its two passes at real sizes, on fake tensors."""
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "num_hidden_layers": 1}
    with torch.device("meta"):
        model = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).requires_grad_(False)
        layer = (adapted(model, config) if config else model).bfloat16().layers[0]
        x, tables = torch.empty(4, 2048, 2048).bfloat16().requires_grad_(), torch.empty(2, 1, 2048, 64).bfloat16()
    return dict(capture.graphs(layer, x, position_embeddings=(tables[0].clone(), tables[1].clone())))


def test_a_layer_with_adapters_keeps_computes_and_stores_little_more_than_a_frozen_one():
    ours, frozen = llama_layer(lora(r=16, target_modules="all-linear")), llama_layer(None)

    def kept(passes):
        saved = passes["backward"].graph.find_nodes(op="placeholder")
        return sum(x.nbytes for node in saved for x in tensors_of(node))

    assert kept(ours) < 1.01 * kept(frozen)
    for name in ("forward", "backward"):
        assert rival.flops(ours[name].graph.nodes) < 1.05 * rival.flops(frozen[name].graph.nodes)
    forward, backward = cuts = [cut(ours[name]) for name in ("forward", "backward")]
    assert not any(name_of(node) in PRODUCTS for each in cuts for node in each.left_out)
    assert (len(forward.places), len(backward.places)) == (3, 4)
    forward, backward = ("".join(programs(place.region)[0] for place in each.places) for each in cuts)
    assert (sums_in(forward), sums_in(backward)) == ([2] * 7, [2, 2, 2, 3, 3, 4])
    # Only the first norm has a pass of its own, and no norm's output is written: its scale follows the products.
    assert [(text.count("with gemm"), text.count("with tiles")) for text in (forward, backward)] == [(9, 1), (19, 0)]
    assert (forward.count("store("), backward.count("store(")) == (16, 23)
