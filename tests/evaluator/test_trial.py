import dataclasses

import pytest
import torch

from coda_agent.compiler import Executable, Target, lower
from coda_agent.evaluator.cases import Case
from coda_agent.evaluator.checks import Rejected, check_kernels, check_meaning
from coda_agent.evaluator.suite import Suite
from coda_agent.primitives import parse, verify
from tests.evaluator.examples import outcome, program, task

NORM = task("z = a @ w.T\nreturn torch.rsqrt(z.float().square().mean(1) + eps)", {"eps": "1e-6"})
ACCUMULATING = task("total += a @ w.T\nreturn total", {"total": "fp32[M, N]"})


def norm(returns):
    return program("squares = row_sum(acc * acc)", returns, extra=["eps"])


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_correct_program_passes_every_case(dtype):
    verdict = outcome(task(dtype=dtype), program())
    assert verdict.correct and verdict.passes == 1 and verdict.cases == 8
    assert 0 < verdict.closest["rounding"] < 1
    assert ("lowering" in verdict.closest) == (dtype != "fp32")


@pytest.mark.parametrize(
    ("reference", "source"),
    [
        (task("return F.gelu(a @ w.T)"), program("y = store(gelu_tanh(acc))")),
        (task("return 30 * torch.tanh(a @ w.T / 30)"), program("y = store(acc)")),
        (task("return (a @ w.T).clamp(max=20)"), program("y = store(acc)")),
        (task("return 1e-9 * (a @ w.T)"), program("y = store(0 * acc)")),
        (NORM, norm("rsqrt(squares / (w.shape[0] - 1) + eps)")),
        (NORM, norm("rsqrt(squares / w.shape[0] + 10 * eps)")),
        (NORM, norm("rsqrt(squares / w.shape[0] + 1e-6)")),
        (NORM, norm("rsqrt(squares / 384 + eps)")),
        (task(), program(left="a[:, :512]", right="w[:, :512].T")),
    ],
    ids=["gelu", "cap", "clamp", "zeros", "n-1", "eps", "fixed-eps", "fixed-size", "only-short-sums"],
)
def test_mistakes_that_hide_under_rounding_fail_the_algebra(reference, source):
    verdict = outcome(reference, source)
    assert (verdict.stage, verdict.failure.kind, verdict.failure.ours, verdict.passes) == (
        "algebra",
        "algebra",
        False,
        1,
    )


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (program(returns="y, y"), "the reference, (bf16["),
        (program(returns="y.T"), "but the reference's is bf16["),
        (program("y = store(relu(acc), dtype=fp32)"), "is fp32["),
    ],
)
def test_outputs_must_have_the_references_count_shape_and_dtype(source, words):
    failure = outcome(task(), source).failure
    assert failure.kind == "outputs" and words in failure.message


def test_swapped_outputs_are_named():
    reference = task("z = a @ w.T\nreturn z, z.relu()")
    message = outcome(reference, program("z = store(acc)\ny = store(relu(acc))", "y, z")).failure.message
    assert "Output 1 of 2: it holds the values of the reference's output 2" in message


def test_an_input_is_written_if_and_only_if_the_reference_writes_it():
    source = program("y = accumulate(acc, into=total)", extra=["total"])
    assert outcome(ACCUMULATING, source).correct
    apart = outcome(ACCUMULATING, program("y = store(acc + tile(total), dtype=fp32)", extra=["total"]))
    assert "The reference writes to `total`, and the program does not." in apart.failure.message
    failure = outcome(task("return total + a @ w.T", {"total": "fp32[M, N]"}), source).failure
    assert failure.kind == "outputs" and "`total`" in failure.message


def test_a_written_input_must_end_as_the_reference_leaves_it():
    reference = task("z = a @ w.T\ntotal += z\nreturn z", {"total": "fp32[M, N]"})
    failure = outcome(reference, program("y = store(acc)\naccumulate(2 * acc, into=total)", extra=["total"])).failure
    assert "The input `total`" in failure.message and not failure.ours


def test_comparisons_and_counts_are_checked():
    reference = task("z = a @ w.T\nreturn z > 0, (z > 0).sum(1)")
    source = program("y = store(acc > 0)\ncount = row_sum(where(acc > 0, 1.0, 0.0))", "y, cast(count, int64)")
    assert outcome(reference, source).correct
    assert outcome(reference, source.replace("store(acc > 0)", "store(acc > 0.01)")).failure.kind == "algebra"


def test_masked_outputs_are_compared_like_any_other():
    reference = task("z = a @ w.T\nreturn z.masked_fill(~keep, -math.inf)", {"keep": "bool[M, N]"})
    source = program("y = store(where(tile(keep), acc, -inf))", extra=["keep"])
    assert outcome(reference, source).cases == 8
    assert not outcome(reference, source.replace("-inf", "-1e30")).correct


def test_a_case_that_pytorch_overflows_on_is_skipped_with_a_note():
    verdict = outcome(task("return torch.exp(a @ w.T)", dtype="fp16"), program("y = store(exp(acc))"))
    assert verdict.correct and 0 < verdict.cases < 8
    assert any("times 32" in note for note in verdict.notes)


@pytest.mark.parametrize(
    ("reference", "source", "words"),
    [
        (task(dtype="fp32"), program("y = store(relu(cast(acc, bf16)))"), "A store or a cast"),
        (task("return (a @ w.T).float().logsumexp(1)"), program("s = row_sum(exp(acc))", "log(s)"), "fp32 arithmetic"),
    ],
)
def test_lost_precision_is_the_authors_fault(reference, source, words):
    failure = outcome(reference, source).failure
    assert (failure.kind, failure.ours) == ("rounding", False) and words in failure.message


def test_a_program_that_verifies_only_at_the_timed_shape_is_told_so():
    failure = outcome(task(), program(left="a.reshape(512, 1024)")).failure
    assert failure.kind == "program" and "every size" in failure.message


def test_an_enormous_tensor_is_refused_before_it_is_made():
    source = program("store(acc, into=out[: a.shape[0], : w.shape[0]])", "out[: a.shape[0], : w.shape[0]]")
    source = source.replace("    with", "    out = empty(1000000, 1000000, dtype=bf16)\n    with")
    assert "1,000,000,000,000 elements" in outcome(task(), source).failure.message


def with_empty(source):
    return source.replace("    with", "    e = empty(a.shape[0], w.shape[0], dtype=a.dtype)\n    with", 1)


def in_two_parts(start):
    """The second block gives the right answer where `e` is stored, and also where it is NaN."""
    source = with_empty(program("store(0 * acc, into=e[:, :1])", right="w[:1].T"))
    blocks = [
        f"with gemm(a, w[{start}:].T) as acc:\n        store(0 * acc, into=e[:, {start}:])",
        "with gemm(a, w.T) as acc:\n        y = store(where(abs(tile(e)) > 0, 0.0, relu(acc)))",
    ]
    return source.replace("return", "\n    ".join([*blocks, "return"]))


HALF_IF_STALE = "w.T, live_k=cast(where(sum(e[0]) == sum(e[0]), a.shape[1] // 2, a.shape[1]), int32)"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (with_empty(program(right=HALF_IF_STALE)), "line 3: a program that is judged cannot have `live_rows` or"),
        (with_empty(program("y = store(where(sum(e[0]) > 0, 0.0, relu(acc)))")), "line 3: this block reads elements"),
        (in_two_parts(2), "line 7: this block reads elements of an `empty` bf16["),
        (with_empty(program("store(relu(acc), into=e[1:])", "e", left="a[1:]")), "the outputs need elements"),
    ],
    ids=["a count", "through a vector", "a gap", "an output"],
)
def test_a_program_may_not_depend_on_what_memory_held_before(source, words):
    failure = outcome(task(), source).failure
    assert (failure.kind, failure.ours) == ("program", False) and words in failure.message


def test_a_tensor_that_was_stored_in_parts_may_be_read():
    case = Suite(task(), 0).small[0]
    assert check_meaning(verify(parse(in_two_parts(1)), case.arguments), case)["algebra"] < 1


def test_a_thorough_suite_has_every_distribution_at_the_ragged_shape():
    ragged = Suite(task(), 0, thorough=True).ragged
    assert len({case.distribution for case in ragged}) == 6
    assert all(size > 128 and size % 2 for size in ragged[0].sizes.values())
    assert [case.distribution for case in ragged if case.sizes["M"] == 1] == ["normal"]


def beyond(output, offset):
    return output.as_strided((1,), (1,), output.storage_offset() + offset)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda arguments, output: beyond(output, output.numel()).zero_(), "wrote after"),
        (lambda arguments, output: beyond(output, -1).zero_(), "wrote before"),
        (lambda arguments, output: beyond(output, -1).copy_(beyond(arguments[0], -1)), "wrote before"),
        (lambda arguments, output: arguments[1][0, 0].neg_(), "changed the input `w`"),
        (lambda arguments, output: output[-1, -1:].add_(beyond(arguments[0], arguments[0].numel())), "NaN"),
        (lambda arguments, output: output[-1, -1].add_(1), "1 of 3,000 elements"),
        (lambda arguments, output: output.view(torch.int16).bitwise_and_(-2), "the program's meaning"),
    ],
    ids=["after", "before", "band-to-band", "input", "read-past-the-end", "one-element", "last-bit"],
)
def test_a_kernel_that_strays_from_its_program_is_our_fault(fault, words, monkeypatch):
    case = Case(task(), {"M": 50, "N": 60, "K": 20}, seed=0)
    executable = lower(verify(parse(program()), case.arguments), case.arguments, Target.of("cpu"))
    run = Executable.run

    def faulty(self, arguments, allocate):
        outputs = run(self, arguments, allocate)
        fault(arguments, outputs[0])
        return outputs

    monkeypatch.setattr(Executable, "run", faulty)
    with pytest.raises(Rejected, match=words) as raised:
        check_kernels(executable, case)
    assert (raised.value.failure.kind, raised.value.failure.ours) == ("lowering", True)


def test_a_kernel_that_writes_nothing_finds_no_earlier_result():
    case = Case(task(), {"M": 50, "N": 60, "K": 20}, seed=0)
    executable = lower(verify(parse(program()), case.arguments), case.arguments, Target.of("cpu"))
    check_kernels(executable, case)
    with pytest.raises(Rejected, match="3,000 of them are NaN"):
        check_kernels(dataclasses.replace(executable, launches=()), case)
