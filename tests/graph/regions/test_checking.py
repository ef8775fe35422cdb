import pytest
import torch
from torch._subclasses import FakeTensorMode

from coda_agent.graph.regions import check, checking, programs, remembering, searching
from tests.graph.regions.graphs import normal, only_region

RIGHT = """
def kernel(x, w):
    with gemm(x, w) as acc:
        out = store(acc * rsqrt(row_mean(acc * acc) + 1e-6))
    return out
"""


def normed(x, w):
    z = (x @ w).float()
    return (z * torch.rsqrt(z.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


@pytest.fixture(scope="module")
def region():
    return only_region(normed, normal(5, 16, dtype=torch.bfloat16), normal(16, 32, dtype=torch.bfloat16))


@pytest.mark.parametrize("assertion", ["x.ndim == 2", "x.shape[0] % 64 == 0", "x.shape[0] == 128"])
def test_a_right_program_passes_at_rows_that_it_accepts(region, assertion):
    assert check(region, RIGHT.replace("    with", f"    assert {assertion}\n    with"), "cpu", {"M": 128}) is None


WRONG = {
    "another function": ("row_mean", "row_sum", "is wrong"),
    "a slightly wrong factor": ("store(acc", "store(1.001 * acc", "is wrong"),
    "no epsilon": (" + 1e-6", "", "on tiny values"),
    "a clamp": ("store(acc", "store(clamp(acc, -20, 20)", "on large values"),
    "right at one count of rows": ("store(acc", "store(x.shape[0] / 37 * acc", "is wrong"),
    "right up to a row": ("store(acc", "store(where(row_index() < 3000, acc, 0)", "M=6001"),
    "right up to a count of rows": ("store(acc", "store(minimum(x.shape[0], 500) / x.shape[0] * acc", "M=1001"),
    "wrong at one count of rows": ("store(acc", "store(where(x.shape[0] == 777, 0, acc)", "M=777"),
    "only some rows": ("gemm(x,", "gemm(x[:512],", "it returns bf16[512, 32]"),
    "beyond all reach": ("store(acc", "store(where(row_index() < 9000000, acc, 0)", "too many to check"),
    "another dtype": ("1e-6))", "1e-6), dtype=fp32)", "it returns fp32"),
    "another output": ("return out", "return out, x", "the region returns"),
    "a write": ("    return", "    with tiles(x) as t:\n        store(t, into=x)\n    return", "writes to an argument"),
    "lost digits": ("store(acc", "store((cast(acc + 64, bf16) - 64)", "more error than rounding explains"),
    "a count": ("(x, w) as", "(x, w, live_k=cast(sum(0 * w[0]) + 16, int32)) as", "cannot have `live_rows` or"),
    "stale memory": ("store(acc", "store(where(sum(empty(8, dtype=fp32)) > 0, 0, acc)", "no earlier block has stored"),
    "another signature": ("(x, w):", "(x, w, eps):", "has 3 parameters"),
    "no program": ("with gemm", "for gemm", "line 3"),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_program_fails_with_the_reason(region, name):
    old, new, reason = WRONG[name]
    assert reason in (check(region, RIGHT.replace(old, new), "cpu", {"M": 37}) or "it passed")


def test_inputs_that_must_be_positive_or_in_range_are_drawn_so():
    def function(x, w, variance, labels):
        logits = (x @ w) * variance.rsqrt() / variance
        return logits.gather(-1, labels.where(labels != -100, 0)) * (labels != -100)

    region = only_region(function, normal(5, 16), normal(16, 8), normal(5, 1), torch.zeros(5, 1, dtype=torch.int64))
    assert check(region, programs(region)[0], "cpu") is None


def test_a_right_program_passes_where_the_region_itself_cancels_on_large_values():
    def function(x, w, t, u):
        slope = torch._decomp.decompositions.gelu_backward((x @ w) * u.square().square() * u.square(), t, "tanh")
        return slope, torch.nn.functional.gelu(t, approximate="tanh") * (x @ w)

    shapes = (5, 16), (16, 96), (5, 96), (5, 96)
    region = only_region(function, *(normal(*shape, dtype=torch.bfloat16) for shape in shapes))
    assert check(region, programs(region)[0], "cpu") is None


def test_it_works_under_fake_tensors_and_autocast_and_leaves_the_generator_alone(region):
    state = torch.get_rng_state()
    with FakeTensorMode(), torch.autocast("cpu", torch.float16), torch.device("meta"), torch.inference_mode():
        verdicts = [check(region, RIGHT.replace("1e-6", eps), "cpu") for eps in ("0.000001", "1.0")]
    assert verdicts[0] is None
    assert verdicts[1]
    assert torch.equal(torch.get_rng_state(), state)


def test_programs_and_verdicts_are_read_from_disk_until_our_code_changes(region, monkeypatch):
    def answers():
        monkeypatch.setattr(remembering, "_KNOWN", {})
        return programs(region), check(region, RIGHT, "cpu"), check(region, RIGHT.replace("mean", "max"), "cpu")

    before = answers()
    monkeypatch.setattr(searching, "_searched", lambda region: ["searched again"])
    monkeypatch.setattr(checking, "_fault", lambda *_: "checked again")
    assert answers() == before
    monkeypatch.setattr(remembering, "code_digest", lambda: "another release")
    sources, *verdicts = answers()
    assert sources == ["searched again"]
    assert all("checked again" in verdict for verdict in verdicts)


@pytest.mark.gpu
def test_on_a_gpu_the_kernels_for_the_real_sizes_pass_at_few_rows():
    region = only_region(normed, normal(5, 512, dtype=torch.bfloat16), normal(512, 1024, dtype=torch.bfloat16))
    assert check(region, RIGHT, "cuda", {"M": 16384}) is None
    assert check(region, RIGHT.replace("store(acc", "store((cast(acc + 64, bf16) - 64)"), "cuda", {"M": 16384})


def test_kernels_that_had_no_room_to_run_are_checked_the_next_time(region, monkeypatch, tmp_path):
    def no_room(*_, **__):
        raise torch.OutOfMemoryError

    source = RIGHT.replace("store(acc", "store((cast(acc + 128, bf16) - 128)")
    monkeypatch.setattr(remembering, "code_digest", lambda: str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(checking, "lower", no_room)
        assert check(region, source, "cpu") is None
    assert "more error than rounding explains" in (check(region, source, "cpu") or "it passed")
