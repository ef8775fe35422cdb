import pytest
import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel

from coda_agent.graph.backend.masks import drop_plain_masks


def without_masks(function, **settings):
    """The function after the rewrite alone, and the keywords of each attention in its graphs."""
    calls = []

    def backend(module, inputs):
        drop_plain_masks(module)
        nodes = module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
        calls.extend(node.kwargs for node in nodes)
        return module

    return torch.compile(function, backend=backend, fullgraph=True, **settings), calls


def written_through_a_view(queries, keys):
    mask = keys <= queries
    mask[3:].fill_(True)
    return mask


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
    "written": (written_through_a_view, None),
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
