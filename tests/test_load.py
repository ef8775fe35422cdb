import pytest
import torch

import coda_agent
from coda_agent.errors import InputError, MachineError, ProgramError

SOURCE = "def kernel(a, w, scale):\n    with gemm(a, w.T) as z:\n        y = store(z * scale)\n    return y\n"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "best.py").write_text(SOURCE)
    return tmp_path / "best.py"


def test_a_loaded_program_serves_any_shape_dtype_and_scalar(path):
    kernel = coda_agent.load(path)
    for shape, dtype, scale in [
        ((3, 8), torch.float32, 0.5),
        ((2, 5, 8), torch.float16, 2),
        ((8,), torch.float32, -1.0),
    ]:
        a, w = torch.ones(shape, dtype=dtype), torch.ones(4, 8, dtype=dtype)
        assert torch.equal(kernel(a, w, scale), a @ w.T * scale)


def test_a_run_loads_as_its_best_program_and_several_outputs_are_a_tuple(path):
    path.write_bytes(b"\xef\xbb\xbf" + SOURCE.replace("return y", "return y, y.T").replace("\n", "\r\n").encode())
    y, flipped = coda_agent.load(str(path.parent))(torch.ones(3, 8), torch.ones(4, 8), 1.0)
    assert (y.shape, flipped.shape) == ((3, 4), (4, 3))


def test_a_missing_program_is_named(tmp_path):
    with pytest.raises(InputError, match=r"no best\.py"):
        coda_agent.load(tmp_path)
    with pytest.raises(InputError, match=r"cannot read .*absent\.py"):
        coda_agent.load(tmp_path / "absent.py")


def test_mismatched_tensors_are_refused_at_the_programs_line(path):
    with pytest.raises(ProgramError, match=r"line 2: cannot multiply fp32\[3, 8\] by fp32\[7, 4\]"):
        coda_agent.load(path)(torch.ones(3, 8), torch.ones(4, 7), 1.0)
    with pytest.raises(InputError, match="on cpu and meta"):
        coda_agent.load(path)(torch.ones(3, 8), torch.ones(4, 8, device="meta"), 1.0)


def test_a_cache_that_cannot_be_written_is_named(path, monkeypatch):
    monkeypatch.setenv("CODA_AGENT_CACHE", str(path))
    path.write_text(SOURCE.replace("scale)\n    return", "scale * 0.123)\n    return"))
    with pytest.raises(MachineError, match="CODA_AGENT_CACHE"):
        coda_agent.load(path)(torch.ones(3, 8), torch.ones(4, 8), 1.0)


def test_the_interpreter_leaves_triton_as_it_found_it(path):
    import triton.language as tl

    before = dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))
    coda_agent.load(path)(torch.ones(3, 8), torch.ones(4, 8), 1.0)
    assert (dict(vars(tl)), dict(vars(tl.core)), dict(vars(tl.tensor))) == before


def test_a_tensor_with_no_plain_memory_is_refused(path):
    with pytest.raises(InputError, match="dense tensors"):
        coda_agent.load(path)(torch.ones(3, 8).to_sparse(), torch.ones(4, 8), 1.0)


def test_torch_compile_calls_a_loaded_program_as_it_is(path):
    kernel = coda_agent.load(path)
    compiled = torch.compile(lambda a, w: kernel(a + 1, w, 0.5) + 1, backend="eager", fullgraph=True)
    assert compiled(torch.ones(3, 8), torch.ones(4, 8)).unique().tolist() == [9]


def test_autograd_notices_a_store_into_a_tensor_that_it_saved(path):
    path.write_text("def kernel(x):\n    with tiles(x) as t:\n        y = accumulate(t, into=x)\n    return y")
    weight, x = torch.ones(2, 2, requires_grad=True), torch.ones(2, 2)
    loss = (weight * x).sum()
    coda_agent.load(path)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_program_may_return_scalars_or_take_an_empty_batch(path):
    path.write_text(SOURCE.replace("w.T", "w").replace("return y", "return y, scale * 2, a.shape[2]"))
    y, doubled, size = coda_agent.load(path)(torch.ones(0, 3, 8), torch.ones(0, 8, 4), 1.5)
    assert (y.shape, doubled.item(), size.item()) == ((0, 3, 4), 3.0, 8)
