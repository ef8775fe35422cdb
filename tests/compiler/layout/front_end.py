"""Triton's own account of layouts, from its front end alone."""

import re
from unittest.mock import patch

from triton._C.libtriton import gluon_ir, ir, nvidia
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._semantic import GluonSemantic

from coda_agent.compiler import binaries
from coda_agent.compiler.layout.registers import SAME, Layout
from coda_agent.compiler.layout.shared import SharedLayout

GPU = GPUTarget("cuda", 90, 32)
PTX_VERSION = 80
BACKEND = make_backend(GPU)
CONTEXT = ir.context()
ir.load_dialects(CONTEXT)
BACKEND.load_dialects(CONTEXT)
GLUON = GluonSemantic(gluon_ir.GluonOpBuilder(CONTEXT))


def from_gluon(layout, shape):
    """Of registers only: Triton 3.6 aborts the process if `to_linear_layout` is given a shared layout."""
    found = GLUON.to_linear_layout(layout, list(shape))
    found = getattr(found, "value", found)
    registers, lanes, warps = (tuple(map(tuple, b)) for b in (found.reg_bases, found.lane_bases, found.warp_bases))
    return Layout(*map(int, shape), frozenset(registers) - {SAME}, lanes, warps)


def front_end(kernel, types, constants, options=()):
    options = BACKEND.parse_options(dict(options))
    codegen = BACKEND.get_codegen_implementation(options)
    return GluonASTSource(kernel, types, constants, {}).make_ir(
        GPU, options, codegen, BACKEND.get_module_map(), CONTEXT
    )


@gluon.jit
def count_conflicts(out, REGISTERS: gl.constexpr, SHARED: gl.constexpr):
    gl.store(out, gl.bank_conflicts(REGISTERS, SHARED))


def tritons_conflicts(layout, shared):
    """Asked from inside a kernel, as Triton 3.9 requires. The answer is the kernel's one constant."""
    shape, dtype = [layout.rows, layout.columns], {2: gl.bfloat16, 4: gl.float32}[shared.itemsize]
    bases = ([list(basis) for basis in some] for some in (sorted(layout.registers), layout.lanes, layout.warps))
    swizzled = gl.NVMMASharedLayout(shared.swizzle, 8 * shared.itemsize, 2)
    constants = {
        "REGISTERS": gl.distributed_type(dtype, shape, gl.DistributedLinearLayout(*bases, [], shape)),
        "SHARED": gl.shared_memory_descriptor_type(dtype, shape, swizzled, shape),
    }
    module = front_end(count_conflicts, {"out": "*i32", **dict.fromkeys(constants, "constexpr")}, constants)
    (count,) = set(re.findall(r"arith.constant (\d+) : i32", str(module)))
    return int(count)


def conversions_through_shared_memory(module):
    """How many conversions Triton gives scratch space to. This stops long before any machine code."""
    module.context = CONTEXT
    BACKEND.gluon_to_ttgir(module, {}, BACKEND.parse_options({}), GPU.arch)
    passes = ir.pass_manager(CONTEXT)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(passes, GPU.arch, PTX_VERSION)
    passes.run(module, "allocate")
    return sum("ttg.convert_layout" in line and "allocation.offset" in line for line in str(module).splitlines())


def trace(emitted):
    """A kernel's module, its conversions between unlike layouts, and its copies to and from shared memory."""
    conversions, traffic = set(), set()

    def converts(value, layout, assert_trivial):
        if assert_trivial:  # which Triton then proves
            return
        source, target = (from_gluon(each, value.type.shape) for each in (value.type.layout, layout))
        if source != target:
            conversions.add((source, target))

    def copies(kind, memory, layout):
        if not isinstance(memory.layout, gl.NVMMASharedLayout):  # then TMA does not serve it
            return
        registers = from_gluon(layout, memory.shape)
        shared = memory.dtype.primitive_bitwidth // 8, memory.layout.swizzle_byte_width
        traffic.add((kind, registers, SharedLayout(registers.rows, registers.columns, *shared)))

    def watching(name, note):
        original = getattr(GluonSemantic, name)

        def watched(self, *arguments):
            note(*arguments)
            return original(self, *arguments)

        return patch.object(GluonSemantic, name, watched)

    types = {name: type for name, type, _ in binaries._signature(emitted)}
    binaries._hash_device_functions()
    with (
        watching("convert_layout", converts),
        watching("shared_load", lambda memory, layout: copies("load", memory, layout)),
        watching("shared_store", lambda memory, value: copies("store", memory, value.type.layout)),
    ):
        module = front_end(binaries.import_kernel(emitted.source), types, {}, emitted.options)
    return module, conversions, traffic
