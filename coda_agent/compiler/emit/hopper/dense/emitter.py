"""Writes the dense kernel: one producer warp that feeds a ring by TMA, and one or two consumer warpgroups."""

from coda_agent.compiler.emit.hopper.dense.consumer import Consumer
from coda_agent.compiler.emit.hopper.dense.epilogue import TmaEpilogue
from coda_agent.compiler.emit.hopper.dense.producer import Producer
from coda_agent.compiler.emit.hopper.dense.roles import Role
from coda_agent.compiler.emit.kernels import KernelKind
from coda_agent.compiler.emit.source import GLUON_IMPORTS, TYPES, Code
from coda_agent.compiler.plan import REGISTERS_AT_LAUNCH, Plan
from coda_agent.compiler.plan.dense.candidates import dense_plans
from coda_agent.compiler.plan.dense.geometry import STAGING_BUFFERS, Geometry, dense_obstacle
from coda_agent.compiler.plan.swapped.candidates import with_swapped_rivals
from coda_agent.compiler.plan.workload import Workload
from coda_agent.compiler.toolchain.emitted import Emitted
from coda_agent.primitives.mainloops import Product

DEVICE_MODULES = "arithmetic, cluster, hopper, overlap, statistics,{} tiles"


def emit(work: Workload, plan: Plan) -> Emitted:
    epilogue = TmaEpilogue(Geometry(work, plan))
    role = Role(epilogue)
    consume, produce = Consumer(epilogue).write(), Producer(epilogue).write()
    shared, own = _allocations(role)
    names = [*shared, *own, *role.parameters.names]
    consumed, produced = consume.mentions(names), produce.mentions(names)
    pieces = [
        GLUON_IMPORTS.format("mbarrier, tma", DEVICE_MODULES.format(" teams," * (role.geometry.members > 1))),
        produce.as_function("@gluon.jit", "produce", produced),
        consume.as_function("@gluon.jit", "consume", [*consumed, "CONSUMER: gl.constexpr"]),
        _entry(role, shared, own, consumed, produced).as_function("@gluon.jit", "kernel", role.parameters.names),
    ]
    options = {"num_warps": 4, "maxnreg": REGISTERS_AT_LAUNCH, "launch_pdl": True}
    return role.parameters.emitted(pieces, role.grid, epilogue.inferred, **options)


DENSE = KernelKind(
    takes=lambda block: type(block.mainloop) is Product and not block.quantized,
    plans=lambda work: with_swapped_rivals(dense_plans(work), work),
    emit=emit,
    obstacle=dense_obstacle,
)


def _allocations(role: Role) -> tuple[dict[str, str], dict[str, str]]:
    """Shared memory by name: what the whole thread block uses, and what each consumer has to itself."""
    plan, geometry = role.plan, role.geometry
    dtype, own = TYPES[role.loops[0].left.dtype][1], {}
    shared = {"lefts": f"hopper.allocate({dtype}, {plan.stages * plan.sharers}, {plan.rows})"}
    for at, run in enumerate(geometry.runs):
        pieces = plan.stages * len(run) * geometry.pieces
        shared[geometry.rights_of(at)] = f"hopper.allocate({dtype}, {pieces}, {geometry.piece_width})"
    releases = plan.team * (2 if plan.multicast else 1)
    shared["ring"] = f"hopper.barriers({plan.stages}, 1), hopper.barriers({plan.stages}, {releases})"
    if role.pingpong:
        shared["order"] = "hopper.barriers(2, 1)"
    if role.split:
        shared["handed"] = f"hopper.barriers(1, {(plan.split_k - 1) * plan.team})"
    if geometry.staging_row_bytes:
        shape = f"{STAGING_BUFFERS}, {plan.rows}, {geometry.staging_row_bytes // 2}"
        own["staging"] = f"hopper.allocate({dtype}, {shape})"
    if geometry.buffers_inputs:
        own["arrivals"] = f"hopper.barriers({plan.input_slots}, 1)"
        for node, item in geometry.tma_inputs.items():
            shape = f"{plan.input_slots}, {plan.rows}, {item.lanes}, {role.epilogue.swizzle(node)}"
            own[role.epilogue.input_names[node]] = f"hopper.allocate({TYPES[item.tensor.dtype][1]}, {shape})"
    return shared, own


def _entry(role: Role, shared: dict[str, str], own: dict[str, str], consumed: list[str], produced: list[str]) -> Code:
    plan, code = role.plan, Code()
    for name, allocation in shared.items():
        code.add(f"{name} = {allocation}")
    for name, allocation in own.items():
        code.add(f"{name} = ({', '.join([allocation] * plan.consumer_count)},)")
    if role.pingpong:
        code.add("hopper.first_to_go(order)")
    code.add(f"cluster.start({role.cluster})")
    code.add("overlap.wait_for_previous()")
    code.add("overlap.admit_next()")
    code.add("gl.warp_specialize([")
    for consumer in range(plan.consumer_count):
        arguments = ", ".join(f"{name}[{consumer}]" if name in own else name for name in consumed)
        code.add(f"    (consume, ({arguments}, gl.constexpr({consumer}))),")
    code.add(f"    (produce, ({', '.join(produced)})),")
    workers = plan.consumer_count - 1  # the first consumer is the kernel's own four warps
    code.add(f"], {[4] * workers + [1]}, {[plan.registers[0]] * workers + [plan.registers[1]]})")
    return code
