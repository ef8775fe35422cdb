"""Tiny Hugging Face models, with weights large enough that every term shows."""

import copy
import math

import torch
import transformers

from coda_agent import nn
from tests.nn.comparing import assert_same

VOCABULARY = 67
GRAPH = "a graph"  # in a profile
TRACED = []


def tiny(family="Llama", **settings):
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    settings = {"num_hidden_layers": 1, "vocab_size": VOCABULARY, **sizes, **settings}
    kind = getattr(transformers, f"{family}ForCausalLM")
    model = kind(kind.config_class(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_(std=parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 1.0)
    return model


def with_fused_copy(model):
    return model, nn.fuse(copy.deepcopy(model))


def batch(rows=2, length=9, device="cpu"):
    tokens = torch.randint(VOCABULARY, (rows, length), device=device)
    return {"input_ids": tokens, "labels": tokens.clone()}


def loss_and_gradients(model, inputs, call=None):
    model.zero_grad()
    loss = (model if call is None else call)(**inputs).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_trains_alike(model, fused, inputs, call=None, plain_call=None, **tolerance):
    assert_same(loss_and_gradients(fused, inputs, call), loss_and_gradients(model, inputs, plain_call), **tolerance)


def linear_flops(model, inputs=None):
    """What PyTorch's own linear maps do in a forward pass with labels, outside any graph."""
    with torch.profiler.profile(record_shapes=True) as profile, torch.no_grad():
        model(**inputs or batch())

    def is_inside(event):
        names = (GRAPH, "aten::linear", "(dynamo_timed)")  # the last is tracing
        return event is not None and (event.name.endswith(names) or is_inside(event.cpu_parent))

    own = [event for event in profile.events() if event.name == "aten::linear" and not is_inside(event.cpu_parent)]
    return sum(2 * math.prod(event.input_shapes[0]) * event.input_shapes[1][0] for event in own)


def as_traced(graph_module, example_inputs, **_):
    """Stands for the back end where a test is about which graphs there are. It is far quicker."""
    TRACED.append(graph_module)
    return torch.profiler.record_function(GRAPH)(graph_module.forward)
