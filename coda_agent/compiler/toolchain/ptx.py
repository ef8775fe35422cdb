"""Hopper instructions that Gluon has no word for, made by rewriting the PTX that Triton emits.

A kernel marks a stretch of its code with comments (`device/marks.py`), and the function of that name here rewrites it.
PTX with no marks passes through unchanged.
"""

import re
from collections.abc import Callable

from coda_agent.errors import CompilerError

_MARKED = re.compile(r"// coda: (\w+) (\d+)\n(.*?)// coda: end\n", re.DOTALL)
_WGMMA = re.compile(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)(k16\S+) \{([^}]*)\}, (%rd\d+), (%rd\d+), ([^;]*);")
_ARRIVE = re.compile(r"(@%p\d+ )?mbarrier\.arrive\S*\.b64 _, \[([^\]]+)\];")
_TMA_LOAD = re.compile(r"(cp\.async\.bulk\.tensor\.\dd)\.shared::(?:cluster|cta)(\.global\S+) ([^;]*);")
_TENSOR_MAP = re.compile(r"\.param \.align \d+ \.b8 (\w+)\[128\]")
_BODY = re.compile(r"^\{\n", re.MULTILINE)

# In a matrix descriptor, the distance from one swizzled strip of an N-major operand to the next, in 16 bytes.
_STRIP_FIELD = 0x3FFF << 16
_SLICES = 4  # a step of K is four instructions of 16


def rewrite(ptx: str) -> str:
    marks = {name: int(number) for name, number, _ in _MARKED.findall(ptx)}
    if not marks:
        return ptx
    ptx = _MARKED.sub(lambda mark: "\n" + _RULES[mark[1]](mark[3], int(mark[2])), ptx)
    if "cluster" in marks:
        ptx = _with_prologue(ptx, marks["cluster"])
    if (size := marks.get("cluster", marks.get("meet", 1))) > 1:
        ptx = _replaced(_BODY, lambda _: f".explicitcluster\n.reqnctapercluster {size}, 1, 1\n{{\n", ptx, count=1)
    return ptx


def _with_prologue(ptx: str, cluster: int) -> str:
    """Every descriptor is fetched while the barriers are being set up, rather than at its first use."""
    lines = ["{", ".reg .b64 map;", ".reg .b32 thread;", ".reg .pred chosen;", "mov.u32 thread, %tid.x;"]
    lines.append("setp.eq.u32 chosen, thread, 128;")
    for name in _TENSOR_MAP.findall(ptx):
        lines += [f"mov.b64 map, {name};", "cvta.param.u64 map, map;", "@chosen prefetch.tensormap [map];"]
    if cluster > 1:
        # A cluster's barrier counts every thread, and all but the first four warps are parked until they get a role.
        lines += ["setp.ge.u32 chosen, thread, 128;", "@chosen barrier.cluster.arrive.relaxed.aligned;"]
    return _replaced(_BODY, lambda _: "{\n" + "\n".join([*lines, "}\n"]), ptx, count=1)


def _cluster(code: str, size: int) -> str:
    sync = (
        "fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;"
    )
    return f"{code}\n{sync}\n" if size > 1 else code


def _meet(code: str, _: int) -> str:
    """A barrier for every thread of a cluster. Any parked warps must have arrived."""
    return f"{code}\nbarrier.cluster.arrive.release.aligned;\nbarrier.cluster.wait.acquire.aligned;\n"


def _multicast(code: str, size: int) -> str:
    """Each load lands at the same place in every thread block of the cluster, and signals each one's barrier."""

    def to_all(load: re.Match[str]) -> str:
        return f"{load[1]}.shared::cluster{load[2]}.multicast::cluster {load[3]}, {2**size - 1};"

    return _replaced(_TMA_LOAD, to_all, code)


def _arrive_everywhere(code: str, size: int) -> str:
    return _replaced(_ARRIVE, lambda arrive: "\n".join(_arrive_at(rank, arrive, "") for rank in range(size)), code)


def _warp_by_warp(code: str, _: int) -> str:
    """Triton makes all the warps meet, and one thread arrive for them. Here none meet, and each arrives for itself."""

    def by_first_lane(arrive: re.Match[str]) -> str:
        first = ".reg .b32 lane; .reg .pred first; mov.u32 lane, %laneid; setp.eq.u32 first, lane, 0;"
        return f"{{ {first} @first mbarrier.arrive.shared::cta.b64 _, [{arrive[2]}]; }}"

    return _replaced(_ARRIVE, by_first_lane, re.sub(r"\bbar(rier)?(\.cta)?\.sync[^;]*;", "", code))


def _publish(code: str, rank: int) -> str:
    """An arrival at another thread block's barrier, after which that block may read what this one wrote."""
    return _replaced(_ARRIVE, lambda arrive: _arrive_at(rank, arrive, ".release.cluster"), code)


def _arrive_at(rank: int, arrive: re.Match[str], order: str) -> str:
    address = f".reg .b32 there; mapa.shared::cluster.u32 there, {arrive[2]}, {rank};"
    return f"{{ {address} {arrive[1] or ''}mbarrier.arrive{order}.shared::cluster.b64 _, [there]; }}"


def _one_wgmma(code: str, count: int) -> str:
    """`count` products of one left operand, whose right operands lie side by side, as one wider product.

    Gluon's tensors are a power of two wide, but the instruction takes any multiple of 8, and then reads its left
    operand from shared memory once.
    """
    found = list(_WGMMA.finditer(code))
    each = count * _SLICES  # of one left operand
    if not found or len(found) % each or any(_used_later(wgmma) for wgmma in found):
        raise CompilerError(f"Triton emitted products that cannot be joined, which is a bug in coda-agent:\n{code}")
    lines = [_WGMMA.sub("", re.sub(r"wgmma\.(fence|commit_group)\.sync\.aligned;", "", code)), "{"]
    lines.append(f".reg .b64 right<{len(found)}>;")
    joined = []
    # Where there are two left operands they alternate, so that no product waits for the one just before it.
    for at in (start + index for index in range(_SLICES) for start in range(0, len(found), each)):
        width, shape, _, left, right, flags = found[at].groups()
        if flags.endswith("1") and count > 1:  # the right operand is N-major
            strip = min(int(width), 64) * 128 // 16 << 16
            lines.append(f"and.b64 right{at}, {right}, {~_STRIP_FIELD}; or.b64 right{at}, right{at}, {strip};")
            right = f"right{at}"
        registers = ",".join(wgmma[3] for wgmma in found[at : at + each : _SLICES])
        instruction = f"wgmma.mma_async.sync.aligned.m64n{int(width) * count}{shape}"
        joined.append(f"{instruction} {{{registers}}}, {left}, {right}, {flags};")
    return "\n".join([*lines, "wgmma.fence.sync.aligned;", *joined, "wgmma.commit_group.sync.aligned;", "}\n"])


def _used_later(wgmma: re.Match[str]) -> bool:
    """Whether anything but another product touches its accumulator, so that it could not be issued later."""
    later = _WGMMA.sub("", wgmma.string[wgmma.end() :])
    return not set(wgmma[3].split(",")).isdisjoint(re.findall(r"%\w+", later))


def _replaced(pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str], code: str, count: int = 0) -> str:
    code, replacements = pattern.subn(replacement, code, count)
    if not replacements:
        raise CompilerError(f"this Triton's PTX has no `{pattern.pattern}`, which is a bug in coda-agent")
    return code


_RULES = {
    rule.__name__.lstrip("_"): rule
    for rule in (_cluster, _meet, _multicast, _arrive_everywhere, _publish, _one_wgmma, _warp_by_warp)
}
