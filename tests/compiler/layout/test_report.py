from coda_agent.compiler import Target
from coda_agent.compiler.layout.report import describe_layouts
from coda_agent.compiler.lowering import lower_with
from coda_agent.compiler.plan import Plan
from coda_agent.evaluator.feedback import feedback
from coda_agent.evaluator.machine import find_machine
from coda_agent.evaluator.profile import estimate
from coda_agent.evaluator.verdict import Verdict
from coda_agent.primitives import parse, verify
from tests.compiler.cases import epilogue

SIZES = {"M": 64, "N": 64, "K": 64}
CLASH = epilogue("x, y = pairs(acc)", "_, z = halves(acc, 32)", "out = store(x * z), row_sum(y)", "return out")


def lowered(case):
    arguments = case.arguments(SIZES)
    plans = {0: Plan("hopper", 64, 64, 64, 64, 2)}
    return lower_with(verify(parse(case.source), arguments), arguments, Target.named("sm_90"), plans), arguments


def test_every_line_has_its_layouts_and_every_move_its_cost():
    text = "\n".join(describe_layouts(lowered(CLASH)[0].launches[0].work.layouts))
    assert "L0        64x64: lanes c2 c4 r1 r2 r4, warps r16 r32, registers c1 c8 c16 c32 r8" in text
    for fact in ("line 2    L0: accumulator", "line 3    L1: split", "line 4    L2: split", "line 5    L1: multiply"):
        assert fact in text
    moves = [line.split()[2] for line in text.splitlines() if line.endswith(" cycles")]
    assert sorted(moves) == ["converts", "reduces", "stores"]


def test_feedback_names_a_forced_conversion_with_its_line_and_cost():
    executable, arguments = lowered(CLASH)
    profile = estimate(executable, SIZES, arguments, find_machine().roofline)
    text = feedback(Verdict(correct=True, stage="kernel", passes=1, profiles=[profile]))
    (conversion,) = executable.launches[0].work.layouts.conversions
    (tip,) = (line for line in text.splitlines() if "conversion" in line)
    assert tip.startswith("- Line 5: a layout conversion by warp shuffles, for an operand of multiply")
    assert f"{conversion.route.cycles} cycles" in tip
