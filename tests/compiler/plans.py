from coda_agent.compiler import Target
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan.dense.candidates import feasible_plans
from coda_agent.compiler.plan.workload import Workload
from coda_agent.primitives import parse, verify


def every_hopper_plan(source, arguments):
    """For each block with a product, every plan that it fits."""
    products = [block for block in verify(parse(source), arguments).blocks if block.terms]
    return [list(feasible_plans(Workload(block, Memory(arguments), Target.named("sm_90")))) for block in products]
