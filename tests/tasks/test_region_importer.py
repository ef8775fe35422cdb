import pytest
import torch
import torch.nn.functional as F

import coda_agent
from coda_agent.tasks import derive_shape, draw, exact
from coda_agent.tasks.importer import from_region
from coda_agent.tasks.lint import lint


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def task_of(function, *arguments):
    (each,) = coda_agent.explain(function, *arguments).regions
    return each.region, each.sizes, from_region(each.region, each.sizes, "a_region", "About it.")


def rotated(x, w, cos):
    heads = (x @ w.T).unflatten(-1, (-1, 32))
    return heads * cos[:, None] + torch.cat([-heads[..., 16:], heads[..., :16]], -1)


CASES = {
    "heads": (rotated, meta(3, 20, 200), meta(384, 200), meta(20, 32)),
    "halves": (lambda x, w: (lambda a, b: F.gelu(a) * b)(*(x @ w.T).chunk(2, -1)), meta(1, 200), meta(384, 200)),
    "scattered": (
        lambda x, w, t: t.slice_scatter((x @ w.T).relu(), -1, 128, 384),
        *(meta(60, 200), meta(256, 200), meta(60, 384)),
    ),
    "dropout": (lambda x, w: F.dropout(x @ w, 0.25).float().sum(-1) / 384, meta(60, 200), meta(200, 384)),
    "indices": (
        lambda x, w, labels: F.cross_entropy((x @ w.T).float(), labels, reduction="none"),
        *(meta(60, 200), meta(384, 200), meta(60, dtype=torch.int64)),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_regions_task_computes_what_it_does_at_any_token_count_and_its_widths_scale_down(name):
    region, _, task = task_of(*CASES[name])
    assert lint(task) == []
    arguments = draw(task, task.shapes[0] | dict.fromkeys(region.variables, 7))
    wide = [x.double() if x.is_floating_point() else x for x in arguments]
    expected = region(*wide, wide=True)
    torch.testing.assert_close(exact(task, arguments), expected)
    assert not task.pinned
    assert max(size for x in draw(task, derive_shape(task, "small")) for size in x.shape) < 200


def test_the_file_is_plain_pytorch_with_named_sizes():
    *_, task = task_of(lambda x, w, stream: stream + F.silu(x @ w.T), meta(64, 32), meta(48, 32), meta(64, 48))
    assert "torch.ops" not in task.text
    assert "x @ w.T" in task.text
    assert {entry.name: entry.values for entry in task.inputs} == {"x": "normal", "w": "weight", "t": "normal"}
    assert sorted(task.shapes[0].values()) == [32, 48, 64]
