import re

import pytest

from coda_agent.compiler.toolchain.ptx import rewrite
from coda_agent.errors import CompilerError

LOAD = "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes [%r1], [%rd1, {%r2}], [%r3];"


def marked(rule, number, code):
    return f"// coda: {rule} {number}\n{code}\n// coda: end\n"


def product(registers, left, right, n_major=0):
    """One step of K, as Triton writes it."""
    instruction = "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16"
    slices = [f"{instruction} {{{registers}}}, %rd{left}{k}, %rd{right}{k}, 1, 1, 1, 0, {n_major};" for k in range(4)]
    return "\n".join(["wgmma.fence.sync.aligned;", *slices, "wgmma.commit_group.sync.aligned;\n"])


def test_pieces_become_one_wide_product_and_two_left_operands_alternate():
    code = "".join(product(f"%r{left}{right}", left, right) for left in (1, 2) for right in (5, 6, 7))
    ptx = rewrite(marked("one_wgmma", 3, code))
    assert re.findall(r"m64n(\d+)k16\S+ \{(\S+)\}, (\S+), (\S+),", ptx) == [
        ("96", f"%r{left}5,%r{left}6,%r{left}7", f"%rd{left}{k}", f"%rd5{k}") for k in range(4) for left in (1, 2)
    ]
    assert ptx.count("wgmma.commit_group") == ptx.count("wgmma.fence") == 1


def test_n_major_pieces_get_the_distance_between_their_strips():
    ptx = rewrite(marked("one_wgmma", 2, product("%r1", 1, 5, 1) + product("%r2", 1, 6, 1)))
    assert [int(field) >> 16 for field in re.findall(r"or\.b64 \S+ \S+ (\d+);", ptx)] == [32 * 64 * 2 // 16] * 4


def test_a_product_whose_result_is_read_within_the_mark_is_not_moved():
    code = product("%r1", 1, 5) + "mov.b32 %r9, %r1;\n" + product("%r2", 1, 6)
    with pytest.raises(CompilerError, match="cannot be joined"):
        rewrite(marked("one_wgmma", 2, code))


def test_only_a_marked_load_is_multicast():
    ptx = rewrite(LOAD + marked("multicast", 2, LOAD))
    assert ptx.startswith(LOAD) and ptx.count(".multicast::cluster [%r1], [%rd1, {%r2}], [%r3], 3;") == 1
    assert rewrite(LOAD) == LOAD


def test_marked_warps_meet_at_no_barrier_and_each_arrives_for_itself():
    code = "bar.sync 0, 256;\n@%p1 mbarrier.arrive.shared::cta.b64 _, [%r1];"
    ptx = rewrite(marked("warp_by_warp", 0, code) + "bar.sync 1;")
    assert ptx.count("bar.sync") == 1 and "@%p1" not in ptx and "%laneid" in ptx and "_, [%r1];" in ptx


@pytest.mark.parametrize("rule", ["multicast", "arrive_everywhere", "publish", "one_wgmma"])
def test_a_mark_without_its_instruction_is_an_error(rule):
    with pytest.raises(CompilerError, match="bug in coda-agent"):
        rewrite(marked(rule, 2, "mov.b32 %r1, %r2;"))
