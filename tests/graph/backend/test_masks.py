import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModel

from coda_agent.graph.backend.masks import drop_plain_masks


def without_masks(function, **settings):
    """The function after the rewrite alone, and the keywords of each attention in its graphs."""
    calls = []

    def backend(module, inputs):
        drop_plain_masks(module)
        nodes = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        calls.extend(node.kwargs for node in nodes)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return torch.compile(function, backend=backend, fullgraph=True, **settings), calls


def written_through_a_view(queries, keys):
    mask = keys <= queries
    mask[3:].fill_(True)
    return mask


def written_through_data(queries, keys):
    mask = keys <= queries
    mask.data.fill_(True)
    return mask


def written_in_a_list(queries, keys):
    torch._foreach_mul_([keys := keys.clone()], 0)
    return keys <= queries


MASKS = {  # and whether what replaces it is causal
    "causal": (lambda q, k: k <= q, True),
    "causal, strictly": (lambda q, k: q + 1 > k, True),
    "everything": (lambda q, k: q >= 0, False),
    "a window that just holds all": (lambda q, k: (k <= q) & (k > q - 6), True),
    "a window that is one too short": (lambda q, k: (k <= q) & (k > q - 5), None),
    "one key ahead": (lambda q, k: k <= q + 1, None),
    "the past": (lambda q, k: k >= q, None),
    "a hole between the corners": (lambda q, k: (k - 2) * (k - 2) > 0, None),
    "one key left out": (lambda q, k: k != 2, None),
    "a prefix": (lambda q, k: (k <= q) | (k < 2), None),
    "wrapped around": (lambda q, k: (k.to(torch.int8) * 100) >= 0, None),
    "a bias": (lambda q, k: (k <= q).float(), None),
    "one row for all": (lambda q, k: k <= q[:1], None),
    "a triangle": (lambda q, k: torch.ones(6, 6, dtype=torch.bool).tril(), True),
    "a wider triangle": (lambda q, k: torch.ones(6, 6, dtype=torch.bool).tril(1), None),
    "overflowing": (lambda q, k: k + (2**63 - 3) >= q, None),
    "joined to nothing": (lambda q, k: torch.cat([torch.arange(0), k], 1) <= q, None),
    "of a size that depends on values": (lambda q, k: k <= q + k[k > 2].sum(), None),
    "written": (written_through_a_view, None),
    "written through its data": (written_through_data, None),
    "written in a list": (written_in_a_list, None),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_mask_that_is_causal_or_full_is_dropped(name):
    mask, causal = MASKS[name]

    def attend(x):
        positions = torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, attn_mask=mask(positions[:, None], positions[None]))

    torch.compiler.reset()
    compiled, calls = without_masks(attend)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x := torch.randn(2, 2, 6, 8)), attend(x))
    assert [call.get("is_causal") for call in calls] == [causal]


def tiny(model_type, **settings):
    widths = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "vocab_size": 32, "pad_token_id": 0}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(model_type, num_hidden_layers=1, **widths, **heads, **settings)
    return AutoModel.from_config(config, dtype=torch.bfloat16)


def test_a_traced_decoder_attends_as_an_eager_one_until_it_outgrows_its_window():
    model = tiny("mistral", sliding_window=8, use_cache=False)
    compiled, calls = without_masks(model, dynamic=True)
    for length in (5, 8, 9):
        tokens = torch.randint(1, 32, (3, length))
        torch.testing.assert_close(compiled(tokens).last_hidden_state, model(tokens).last_hidden_state)
    assert (calls[0]["attn_mask"], calls[0]["is_causal"], calls[0]["enable_gqa"]) == (None, True, True)
    assert calls[-1]["attn_mask"] is not None


def test_a_mask_that_comes_of_an_input_stays():
    def attend(x, kept):
        return F.scaled_dot_product_attention(x, x, x, attn_mask=kept & (torch.arange(6)[:, None] >= 0))

    compiled, calls = without_masks(attend)
    compiled(torch.randn(2, 2, 6, 8), torch.ones(6, dtype=torch.bool))
    assert calls[0]["attn_mask"] is not None


def causal(length, window=None):
    queries, keys = torch.arange(length)[:, None], torch.arange(length)
    return keys <= queries if window is None else (keys <= queries) & (keys > queries - window)


def test_the_result_keeps_its_strides_under_another_kernel():
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, causal(6)[None])

    compiled, calls = without_masks(attend)
    x = torch.randn(2, 6, 4, 8).transpose(1, 2)
    torch.testing.assert_close(compiled(x), attend(x), check_stride=True)
    assert calls[0]["is_causal"]


@pytest.mark.parametrize(("heads", "kernel", "shared"), [(4, None, True), (1, None, None), (4, SDPBackend.MATH, None)])
def test_heads_stay_repeated_for_a_broadcast_query_or_a_chosen_kernel(heads, kernel, shared):
    def attend(q, k):
        k = k[:, :, None].expand(2, 2, 2, 6, 8).reshape(2, 4, 6, 8)
        with contextlib.nullcontext() if kernel is None else sdpa_kernel(kernel):
            return F.scaled_dot_product_attention(q, k, k, causal(6))

    torch.compiler.reset()
    compiled, calls = without_masks(attend)
    q, k = (torch.randn(2, count, 6, 8, dtype=torch.bfloat16) for count in (heads, 2))
    torch.testing.assert_close(compiled(q, k), attend(q, k))
    assert calls[0].get("enable_gqa") == shared


@pytest.mark.parametrize(("window", "dropped"), [(8, None), (16, True)])
def test_no_guard_narrows_a_range_that_the_user_marked(window, dropped):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, causal(x.shape[2], window))

    torch.compiler.reset()
    compiled, calls = without_masks(attend)
    torch._dynamo.mark_dynamic(x := torch.randn(2, 2, 6, 8), 2, min=2, max=16)
    torch.testing.assert_close(compiled(x), attend(x))
    assert [call.get("is_causal") for call in calls] == [dropped]


def test_a_mask_may_be_cut_where_a_value_says():
    def attend(x, start):
        torch._check((first := start.item()) >= 0)
        torch._check(first <= 2)
        return F.scaled_dot_product_attention(x, x, x, causal(8).narrow(0, first, 6).narrow(1, first, 6))

    inputs = torch.randn(2, 2, 6, 8), torch.tensor(1)
    torch.testing.assert_close(without_masks(attend)[0](*inputs), attend(*inputs))


def test_a_mask_under_a_transform_stays():
    gradient = torch.func.grad(lambda x: F.scaled_dot_product_attention(x, x, x, causal(6)).sum())
    torch.testing.assert_close(without_masks(gradient)[0](x := torch.randn(2, 2, 6, 8)), gradient(x))
