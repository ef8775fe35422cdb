"""What the Hopper back end adds to the shared epilogue: explicit register layouts."""

from coda_agent.compiler.epilogue import Epilogue, Frame, Value
from coda_agent.compiler.memory import Memory
from coda_agent.compiler.plan import Plan
from coda_agent.compiler.source import Code, Parameters
from coda_agent.primitives.ir import Block
from coda_agent.primitives.lanes import Lanes

# In a wgmma accumulator a thread holds two adjacent columns of every eight.
COLUMNS_ACROSS_THREADS = (2, 4)


class HopperEpilogue(Epilogue):
    """Values stay in the accumulator's layout, TILE, except that pairs and groups keep the layouts they arise in."""

    def __init__(self, block: Block, plan: Plan, memory: Memory, parameters: Parameters) -> None:
        super().__init__(block, plan, memory, parameters)
        self.layouts = Code()  # once for the kernel
        self._derived: dict[str, str] = {}

    def arange(self, count: int, axis: int, frame: Frame) -> str:
        return f"gl.arange(0, {count}, gl.SliceLayout({1 - axis}, {frame.layout}))"

    def convert(self, value: Value, layout: str) -> Value:
        if value.frame.layout == layout:
            return value
        converted = self.name(self.body, "v", f"gl.convert_layout({value.name}, {layout})")
        return Value(converted, Frame(value.frame.lanes, layout))

    def derived_layout(self, stem: str, value: Value, operation: str) -> str:
        """The layout that Gluon gives to `operation` on a tile like this one, found by trying it on zeros."""
        tried = operation.format(f"gl.zeros(({self.plan.rows}, {self.count(value.frame)}), gl.float32, TILE)")
        if tried not in self._derived:
            self._derived[tried] = self.parameters.fresh(stem)
            self.layouts.add(f"{self._derived[tried]}: gl.constexpr = {tried}.type.layout")
        return self._derived[tried]

    def split(self, value: Value, half: int, side: int, lanes: Lanes, line: int) -> Value:
        value = self.convert(value, "TILE")
        function = "hopper.split_across_threads" if half in COLUMNS_ACROSS_THREADS else "tiles.split"
        result = f"{self.name(self.body, 'halves', f'{function}({value.name}, {half})', line)}[{side}]"
        if half == 1:
            return Value(result, Frame(lanes, self.derived_layout("PAIRS", value, "tiles.split({}, 1)[0]")))
        return self.convert(Value(result, Frame(lanes, "")), "TILE")

    def joined(self, expression: str) -> str:
        return f"gl.convert_layout({expression}, TILE)"

    def group_layout(self, value: Value, span: int) -> str:
        return self.derived_layout("GROUPS", value, f"tl.sum(tiles.groups({{}}, {span}), 2)")

    def spread(self, statistic: str, wide: str) -> str:
        return f"hopper.spread({statistic}, {wide})"
