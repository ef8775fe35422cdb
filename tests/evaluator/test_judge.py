import json

import pytest
import torch

from coda_agent import evaluator
from coda_agent.compiler import Target, lower
from coda_agent.errors import CompilerError, InputError, MachineError
from coda_agent.evaluator import Launch, Profile, Verdict, feedback, trial
from coda_agent.evaluator.judge import Judge
from coda_agent.evaluator.profile import estimate
from coda_agent.evaluator.roofline import H200
from coda_agent.primitives import parse, verify
from coda_agent.tasks import meta_arguments
from tests.evaluator.examples import program, task, task_text


@pytest.fixture(scope="module")
def judge():
    return Judge(task(), device="cpu")


def test_with_no_gpu_a_verdict_has_static_figures_and_claims_no_speedup(judge):
    verdict = judge.submit(program())
    assert verdict.correct and not verdict.measured and verdict.speedup is None and verdict.device == "cpu"
    (launch,) = verdict.profiles[0].launches
    assert (launch.backend, launch.flops, launch.time_us) == ("hopper", 2 * 512 * 384 * 1024, None)
    assert launch.bytes == 2 * (512 * 1024 + 384 * 1024 + 512 * 384) and launch.registers > 0
    assert verdict.time_us == launch.estimate_us > launch.roofline_us == pytest.approx(H200.memory_us(launch.bytes))
    assert sum(launch.causes_us.values()) == pytest.approx(launch.estimate_us, abs=0.05)
    assert "epilogue" in launch.epilogue and launch.epilogue in feedback(verdict)
    assert "estimate for an H200" in feedback(verdict) and "baseline" not in feedback(verdict)
    assert Verdict.model_validate_json(verdict.model_dump_json()) == verdict


def test_a_confirmation_has_more_cases_on_an_unseen_seed_and_repeats(judge):
    quick, full = judge.submit(program()), judge.confirm(program())
    assert full.confirmed and not quick.confirmed and full.cases > quick.cases and full.seeds != quick.seeds
    assert (full.other_gradients, quick.other_gradients) == ((), None)
    assert judge.confirm(program("y = store(acc)")) == judge.confirm(program("y = store(acc)"))


def test_a_wasted_pass_costs_time_and_draws_advice(judge):
    source = program("z = store(acc)").replace(
        "    return", "    with tiles(z) as t:\n        y = store(relu(t))\n    return"
    )
    fused, split = judge.submit(program()), judge.submit(source)
    assert split.passes == 2 and split.time_us > fused.time_us
    assert split.profiles[0].limit_us == pytest.approx(fused.profiles[0].limit_us)
    assert "Line 4: this `tiles` block is a trip through memory" in feedback(split)


def test_a_block_that_the_compiler_split_is_not_called_the_authors_pass():
    arguments = [torch.empty(rows, 64, dtype=torch.bfloat16, device="meta") for rows in (4096, 9000)]
    source = "def kernel(a, w):\n    with gemm(a, w.T) as z:\n        y = store(z / row_max(z))\n    return y"
    executable = lower(verify(parse(source), arguments), arguments, Target.named("sm_90"))
    verdict = Verdict(correct=True, stage="timing", passes=1, profiles=(estimate(executable, {}, arguments, H200),))
    assert "So it was split" in feedback(verdict) and "this `tiles` block" not in feedback(verdict)


def test_a_verdict_says_why_a_product_is_not_on_hopper():
    verdict = Judge(task(dtype="fp32"), device="cpu").submit(program())
    (launch,) = verdict.profiles[0].launches
    assert launch.backend == "portable" and launch.reason and launch.reason in feedback(verdict)


def test_a_rejection_has_its_line_and_compiles_nothing(judge, monkeypatch):
    monkeypatch.setattr(trial, "lower", None)
    verdict = judge.submit(program("y = store(rleu(acc))"))
    assert (verdict.stage, verdict.failure.line, verdict.passes) == ("verify", 3, None) and "^" in feedback(verdict)
    assert judge.submit(program("y = store(acc)")).failure.kind == "algebra"


@pytest.mark.parametrize(("error", "kind"), [(CompilerError("no plan"), "compiler"), (KeyError("x"), "crash")])
def test_a_fault_of_the_compiler_is_not_charged_to_the_author(judge, monkeypatch, error, kind):
    def broken(*arguments, **keywords):
        raise error

    monkeypatch.setattr(trial, "lower", broken)
    verdict = judge.submit(program())
    assert (verdict.correct, verdict.failure.kind, verdict.failure.ours, verdict.passes) == (False, kind, True, 1)
    assert "not in the program" in feedback(verdict)


@pytest.mark.parametrize(("device", "error"), [("tpu", InputError), ("cuda:x", InputError), ("cuda:99", MachineError)])
def test_a_device_that_is_not_there_is_named(device, error):
    with pytest.raises(error, match=device):
        Judge(task(), device=device)


def measured(time_us=100.0, **facts):
    usual = dict(name="block 1", line=2, kind="gemm", backend="hopper", flops=10**9, bytes=10**6, bound="compute")
    launch = Launch(**usual, roofline_us=70, time_us=time_us, plan="a plan", registers=168, **facts)
    baselines = {"eager": 300, "torch.compile": 150}
    return Profile(
        sizes={"M": 8}, launches=[launch], measured=True, time_us=time_us, limit_us=70, baselines_us=baselines
    )


def test_speedups_over_several_shapes_combine_geometrically():
    verdict = Verdict(correct=True, stage="timing", passes=1, profiles=[measured(75), measured(300)])
    assert (verdict.time_us, verdict.speedup) == pytest.approx((150, 1))


@pytest.mark.parametrize(
    ("profile", "advice"),
    [
        (measured(), None),
        (measured(spill_bytes=64), None),
        (measured(spill_bytes=640), "spill"),
        (measured(estimate_us=90, causes_us={"product": 85, "alu": 5}), None),
        (measured(estimate_us=90, causes_us={"product": 50, "alu": 40}), "44% of the total goes to ALU arithmetic"),
        (measured(estimate_us=90, causes_us={"product": 50, "sfu": 40}), "Each exponential"),
        (measured(estimate_us=90, causes_us={"product": 60, "idle": 30}), "an idle last wave"),
        (measured(serialized_wgmma=True), "serialized"),
    ],
)
def test_advice_is_drawn_from_the_profile(profile, advice):
    text = feedback(Verdict(correct=True, stage="timing", passes=1, profiles=[profile]))
    tips = [line for line in text.splitlines() if line.startswith("- Line 2")]
    assert [advice in tip for tip in tips] == [True] * bool(advice)
    assert f"{70 / profile.time_us:.0%} of its roofline" in text and f"{150 / profile.time_us:.2f}x" in text


def test_a_verdict_from_before_the_estimate_still_calls_its_time_a_roofline():
    profile = measured().model_dump(exclude={"estimated_for", "baselines_us"}) | {"measured": False}
    profile["launches"][0]["time_us"] = None
    text = feedback(Verdict(correct=True, stage="timing", passes=1, profiles=[profile], checker=3))
    assert "the roofline estimate is 100.0 us" in text and "compute-bound" in text and "H200" not in text


def test_feedback_names_the_maps_of_an_epilogue_that_does_not_hide():
    large = task(shapes="{M: 8192, N: 8192, K: 256}")
    sizes, arguments = large.shapes[0], meta_arguments(large, large.shapes[0])
    heavy = verify(parse(program("y = store(relu(log1p(acc * acc)))")), arguments)
    profile = estimate(lower(heavy, arguments, Target.named("sm_90")), sizes, arguments, H200)
    text = feedback(Verdict(correct=True, stage="timing", passes=1, profiles=[profile]))
    assert "limited by ALU arithmetic" in text and "does not hide" in text and "maps: `log1p` at line 3)" in text
    assert "compare storing the product" in text


@pytest.fixture
def command(cli, tmp_path):
    def run(name, source=None, *options):
        (tmp_path / "task.yaml").write_text(task_text("print('noise')\nreturn F.relu(a @ w.T)"))
        (tmp_path / "kernel.py").write_text(source or "")
        files = [str(tmp_path / "task.yaml"), str(tmp_path / "kernel.py")] if source else []
        return cli(name, *files, *options)[:2]

    return run


@pytest.mark.parametrize(("source", "status"), [(program(), 0), (program("y = store(acc)"), 1)], ids=["right", "wrong"])
def test_check_prints_one_object_and_exits_by_the_verdict(command, source, status):
    code, printed = command("check", source, "--json", "--device", "cpu")
    assert (code, json.loads(printed)["correct"], json.loads(printed)["passes"]) == (status, status == 0, 1)


def test_check_exits_with_3_when_the_fault_is_ours(command, monkeypatch):
    failure = evaluator.Failure(kind="compiler", message="no plan", ours=True)
    monkeypatch.setattr(
        evaluator.Evaluator, "submit", lambda *_: Verdict(correct=False, stage="compile", failure=failure)
    )
    assert command("check", program())[0] == 3


def test_explain_prints_the_plan_and_source_that_is_python(command):
    code, printed = command("explain", program(), "--target", "sm_90")
    assert code == 0 and "gemm on hopper" in printed and "@gluon.jit" in printed
    assert "L0: accumulator" in printed and "forces no conversion" in printed
    compile(printed, "explained", "exec")
    assert command("explain", program("y = acc"))[0] == 1


def test_doctor_runs_a_program_and_shows_no_key(command, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-this-test")
    code, printed = command("doctor", None, "--json", "--device", "cpu")
    found = json.loads(printed)
    assert (code, found["ok"], found["OPENAI_API_KEY"]) == (0, True, "set") and "made-up" not in printed
