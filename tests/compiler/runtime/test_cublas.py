"""cuBLAS as one of the plans of a block that only stores a product."""

import ctypes
from types import SimpleNamespace

import pytest
import torch

from coda_agent.compiler import Target, lower
from coda_agent.compiler.emit.cublas import PLAN
from coda_agent.compiler.lowering import candidate_plans, lower_with
from coda_agent.compiler.runtime import cublas
from coda_agent.compiler.runtime.timer import Clock
from coda_agent.evaluator.guards import GuardedMemory
from coda_agent.primitives import parse, verify
from tests.compiler.cases import assert_matches_meaning

H100 = Target.named("sm_90")
ORDERS = [
    ("a[8:, :40]", "b[:, :40].T"),
    ("a.T", "b"),
    ("a[:, 8:]", "b[8:]"),
    ("a[:40].T", "b[:, :40].T"),
    ("a[:1]", "b"),
]


def source(left="a", right="b", stored="acc"):
    return f"def kernel(a, b):\n    with gemm({left}, {right}) as acc:\n        y = store({stored})\n    return y\n"


def matrices(device, dtype=torch.bfloat16):
    return [*torch.randn(2, 96, 96, generator=torch.Generator().manual_seed(0)).to(device, dtype)]


@pytest.mark.parametrize(
    ("stored", "dtype", "backend"),
    [
        ("acc", torch.bfloat16, "cublas"),
        ("acc, dtype=fp32", torch.float16, "cublas"),
        ("acc, dtype=fp16", torch.bfloat16, "hopper"),
        ("2 * acc", torch.bfloat16, "hopper"),
        ("acc", torch.float32, "portable"),
    ],
)
def test_a_size_class_keeps_cublas_only_for_a_bare_product(stored, dtype, backend):
    arguments = matrices("meta", dtype)
    program = verify(parse(source(stored=stored)), arguments)
    ((plan, *_),) = candidate_plans(program, arguments, H100, fixed={0: PLAN})
    (launch,) = lower_with(program, arguments, H100, {0: plan}).launches
    assert (launch.backend, launch.flops) == (backend, 2 * 96**3)


def gemm_ex(_, right_op, left_op, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, *rest):
    """As cuBLAS's manual defines it, on the host's memory."""

    def column_major(address, rows, columns, pitch, transposed):
        rows, columns = (columns, rows) if transposed else (rows, columns)
        assert pitch >= rows
        memory = (ctypes.c_int16 * (pitch * (columns - 1) + rows)).from_address(address.value)
        matrix = torch.frombuffer(memory, dtype=torch.bfloat16).as_strided((rows, columns), (1, pitch))
        return matrix.T if transposed else matrix

    product = column_major(a, m, k, lda, right_op).float() @ column_major(b, k, n, ldb, left_op).float()
    column_major(c, m, n, ldc, False).copy_(product)
    return 0


@pytest.mark.parametrize(("left", "right"), ORDERS)
def test_operands_in_either_order_are_described_as_column_major(monkeypatch, left, right):
    modes = {"cublasGetMathMode": lambda *_: 0, "cublasSetMathMode": lambda *_: 0}
    monkeypatch.setattr(cublas, "library", lambda: SimpleNamespace(cublasGemmEx=gemm_ex, **modes))
    monkeypatch.setattr(torch._C, "_cuda_getCurrentBlasHandle", lambda: 0, raising=False)
    arguments = matrices("cpu")
    program = verify(parse(source(left, right)), arguments)
    (launch,), operands = lower_with(program, arguments, H100, {0: PLAN}).launches, program.blocks[0].mainloop.operands
    first, second = (view.of(arguments[view.buffer.argument])[0].float() for view in operands)
    out = torch.zeros(len(first), second.shape[1], dtype=torch.bfloat16)
    cublas.launcher(launch.work)([x.data_ptr() for x in (*arguments, out)])
    torch.testing.assert_close(out, (first @ second).bfloat16())


@pytest.mark.gpu
@pytest.mark.parametrize("stored", ["acc", "acc, dtype=fp32"])
@pytest.mark.parametrize(("left", "right"), ORDERS)
def test_cublas_computes_the_meaning(left, right, stored):
    executable = assert_matches_meaning(source(left, right, stored), matrices("cuda"), plans={0: PLAN})
    assert executable.launches[0].backend == "cublas"


@pytest.mark.gpu
def test_a_long_sum_is_rounded_once_and_repeats_in_a_graph_and_between_guard_bands():
    arguments, memory = [torch.randn(rows, 65536, device="cuda").bfloat16() for rows in (24, 64)], GuardedMemory()
    executable = lower(verify(parse(source(right="b.T")), arguments), arguments, Target.of("cuda"), plans={0: PLAN})
    (first,), replayed = executable.run(arguments), []
    exact = arguments[0].double() @ arguments[1].double().T
    assert (first != exact.bfloat16()).float().mean() < 0.05
    Clock(first.device).capture(lambda: replayed.extend(executable.run(arguments)))()
    (guarded,) = executable.run([*map(memory.copy, arguments)], memory.allocate)
    assert torch.equal(first, replayed[0]) and torch.equal(first, guarded) and not memory.breach()
