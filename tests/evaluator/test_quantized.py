import pytest

from coda_agent.compiler import Executable, Target, lower
from coda_agent.evaluator import feedback, profile
from coda_agent.evaluator.cases import Case
from coda_agent.evaluator.checks import Rejected, check_kernels
from coda_agent.evaluator.judge import Judge
from coda_agent.evaluator.roofline import H200
from coda_agent.primitives import parse, verify
from coda_agent.quantized import QuantizedTensor, from_codes
from coda_agent.tasks import builtin_solution, load_task, meta_arguments, parse_task
from tests.evaluator.examples import outcome
from tests.evaluator.test_timing import Bench


def lowered(name, sizes):
    arguments = meta_arguments(load_task(name), sizes)
    return lower(verify(parse(builtin_solution(name)), arguments), arguments, Target.of("cpu")), arguments


def one_code_off(w):
    codes, scales, zeros = w.unpack()
    codes[3, 100] ^= 8
    return from_codes(codes, scales, zeros, format="int4", group=128)


def first_scale_for_all(w):
    codes, scales, zeros = w.unpack()
    return from_codes(codes, scales[:, :1].expand_as(scales), zeros, format="int4", group=128)


def written_at(offset):
    def write(w):
        zeros = w.parts()[2]
        zeros.as_strided((1,), (1,), zeros.storage_offset() + offset).add_(1)
        return w

    return write


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (one_code_off, "The output"),
        (first_scale_for_all, "The output"),
        (written_at(0), "changed the input `w`"),
        (written_at(-1), "wrote before a tensor"),
    ],
)
def test_a_kernel_that_misreads_or_writes_a_quantized_weight_is_caught(fault, words, monkeypatch):
    case = Case(load_task("gemm_int4"), {"M": 16, "N": 70, "K": 200}, 0)
    executable, run = lowered("gemm_int4", case.sizes)[0], Executable.run
    assert check_kernels(executable, case)["rounding"] < 1
    monkeypatch.setattr(Executable, "run", lambda of, given, **more: run(of, (given[0], fault(given[1])), **more))
    with pytest.raises(Rejected, match=words) as caught:
        check_kernels(executable, case)
    assert caught.value.failure.ours


def test_a_task_in_nf4_is_checked_on_its_packed_weight():
    text = load_task("gemm_int4").text.replace("{format: int4, group: 128}", "{format: nf4, nested: true}")
    case = Case(parse_task(text), {"M": 16, "N": 70, "K": 200}, 0)
    executable = lower(verify(parse(builtin_solution("gemm_int4")), case.arguments), case.arguments, Target.of("cpu"))
    assert [launch.kind for launch in executable.launches] == ["expand", "gemm"]
    assert check_kernels(executable, case)["rounding"] < 1


def test_a_wrong_layer_of_experts_fails_the_algebra_and_hears_the_routing():
    source = builtin_solution("moe_int4").replace("w_gate.mT, w_up.mT", "w_up.mT, w_gate.mT")
    failure = outcome(load_task("moe_int4"), source).failure
    assert failure.kind == "algebra" and "uniform routing" in failure.message


def test_the_roofline_counts_packed_bytes():
    sizes = {"M": 1, "N": 1024, "K": 1024}
    executable, arguments = lowered("gemm_int4", sizes)
    size = 1024 * 1024 // 2 + 1024 * 8 * 3 + 2 * 1024 * 2
    assert profile.estimate(executable, sizes, arguments, H200).limit_us == pytest.approx(H200.memory_us(size))


def test_baselines_get_plain_weights_and_each_side_enough_copies_to_overflow_the_cache(monkeypatch, tmp_path):
    bench, seen = Bench(monkeypatch, tmp_path / "gpu.lock"), []
    task = parse_task(load_task("gemm_int4").text.replace("N: 8192, K: 8192", "N: 64, K: 128"))
    rivals = type(task).rivals
    monkeypatch.setattr(type(task), "rivals", lambda of, given: seen.extend(given) or rivals(of, given))
    verdict = bench.judge(task).submit(builtin_solution("gemm_int4"))
    assert verdict.profiles[0].baselines_us == pytest.approx({"eager": 300, "torch.compile": 200})
    assert seen and not any(isinstance(value, QuantizedTensor) for value in seen)
    assert "dequantized beforehand" in feedback(verdict)
    assert len({address for _, address in bench.timed}) == 5  # of 8,384 bytes, for twice a cache of 20,000


@pytest.mark.hopper
@pytest.mark.parametrize("name", ["gemm_int4", "gemm_fp8", "moe_bf16", "moe_int4"])
def test_quantized_and_routed_programs_are_checked_and_timed_on_hopper(name):
    verdict = Judge(load_task(name)).submit(builtin_solution(name))
    assert verdict.correct and verdict.measured, feedback(verdict)
    assert not any("does not fit" in note for note in verdict.notes)
    assert {launch.backend for launch in verdict.profiles[0].launches if launch.kind == "gemm"} == {"hopper"}
