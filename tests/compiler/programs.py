"""Random well-typed programs, with shapes and strides to run them on."""

import random

import torch

from coda_agent.quantized import quantize
from tests.compiler.cases import STATISTICS

# Bounded slopes, so that rounding in a product stays small in the result.
UNARY = ("tanh({})", "sigmoid({})", "silu({})", "gelu({})", "gelu_tanh({})", "relu({})", "abs({})", "sin({})")
UNARY += ("softplus({})", "clamp({}, -1, 2)", "({} * scale)", "(0.5 - {})", "rsqrt(square({}) + 1)", "mish({})")
BINARY = ("({} + {})", "({} - {})", "(tanh({}) * {})", "maximum({}, {})", "({} / (1 + abs({})))")


class RandomProgram:
    """With `aligned`, every product is one that the Hopper back end takes."""

    def __init__(self, seed, device="cpu", aligned=False, largest=200):
        self.random = choose = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.device, self.aligned = device, aligned
        self.dtype = choose.choice([torch.bfloat16, torch.float16] + [torch.float32] * (not aligned))
        self.names, self.arguments, self.lines, self.outputs = ["scale"], [choose.uniform(-1, 1)], [], []
        self.head = choose.choice([2, 4, 8, 16, 32, 64] + [12, 20, 48] * (not aligned))
        self.batch = choose.choice([(), (), (), (2,)])
        self.height = self.size(largest, 1)
        unit = max(self.head, 8) if aligned else self.head
        self.width = self.size(largest, unit)
        self.statistic = None
        for _ in range(choose.choice([1, 1, 2])):
            self.block(largest)
        body = "\n".join(f"    {line}" for line in [*self.lines, f"return {', '.join(self.outputs)}"])
        self.source = f"def kernel({', '.join(self.names)}):\n{body}\n"

    def size(self, largest, unit):
        edge = self.random.choice([1, 63, 64, 65, 128, 129, *(self.random.randint(1, largest) for _ in range(6))])
        return -(-edge // unit) * unit

    def tensor(self, *shape, dtype=None, spread=1.0, operand=False):
        """A new input, as a transposed, padded or offset view as often as not."""
        flipped = len(shape) > 1 and 1 not in shape and self.random.random() < 0.4
        *outer, inner = (*shape[:-2], shape[-1], shape[-2]) if flipped else shape
        exact = self.aligned and (operand or self.random.random() < 0.7)
        start, step = (self.random.choice([0, 8]), 1) if exact else self.random.choice([(0, 1), (0, 1), (3, 1), (1, 2)])
        length = start + inner * step
        storage = torch.randn(*outer, -(-length // 8) * 8 if exact else length, generator=self.generator) * spread
        view = storage.to(dtype or self.dtype).to(self.device)[..., start:length:step]
        return self.add_input(view.mT if flipped else view)

    def add_input(self, tensor):
        self.names.append(f"input{len(self.names)}")
        self.arguments.append(tensor)
        return self.names[-1]

    def indices(self, bound):
        return self.add_input(
            torch.randint(bound, (*self.batch, self.height), generator=self.generator).to(self.device)
        )

    def open(self, largest):
        """Starts a block, and gives the names of its tiles."""
        choose, rows = self.random, (*self.batch, self.height)
        depths = [self.size(largest, 1) for _ in range(choose.choice([1, 1, 2]))]
        lefts = [(self.tensor(*rows, depth, operand=True), depth) for depth in depths]

        def term(left, depth):
            batch = self.batch if choose.random() < 0.3 else ()
            return f"{left} @ {self.tensor(*batch, depth, self.width, spread=depth**-0.5, operand=True)}"

        tiles = [f"acc{index}" for index in range(choose.choice([1, 1, 1, 2, 2, 3]))]
        sums = [" + ".join(term(*left) for left in choose.sample(lefts, choose.randint(1, len(lefts)))) for _ in tiles]
        if not self.aligned and choose.random() < 0.15:
            self.lines.append(f"with tiles({self.tensor(*rows, self.width)}) as acc0:")
            return ["acc0"]
        self.lines.append(f"with gemm({', '.join(sums)}) as ({', '.join(tiles)},):")
        return tiles

    def block(self, largest):
        choose, tiles = self.random, self.open(largest)
        for index in range(choose.randint(1, 4)):
            self.lines.append(f"    value{index} = {self.expression(tiles)}")
            tiles.append(f"value{index}")
        made = [self.result(tiles[-1]), *(self.result(choose.choice(tiles)) for _ in range(choose.randint(0, 2)))]
        for result in made:
            self.outputs.append(f"out{len(self.outputs)}")
            self.lines.append(f"    {self.outputs[-1]} = {result}")
            self.statistic = self.outputs[-1] if result.startswith("row_") else self.statistic

    def expression(self, tiles):
        choose, x, head = self.random, self.random.choice(tiles), self.head
        low, high = f"halves({x}, {head})[0]", f"halves({x}, {head})[1]"
        return choose.choice(
            [
                lambda: choose.choice(UNARY).format(x),
                lambda: choose.choice(BINARY).format(x, choose.choice(tiles)),
                lambda: choose.choice(BINARY).format(x, self.load(self.width, head)),
                lambda: choose.choice(BINARY).format(self.load(self.width, head), x),
                lambda: f"where(column_index() % 3 < row_index() % 4, {x}, {choose.choice(tiles)})",
                lambda: f"interleave(pairs({x})[1], pairs({x})[0] * {self.load(self.width // 2, head // 2)})",
                lambda: f"join({high} + {self.load(self.width // 2, head // 2)}, {low}, {head})",
                lambda: f"{x} * 2 - group_{choose.choice(STATISTICS)}({x}, {head})",
            ]
        )()

    def load(self, width, head):
        rows, dtype = (*self.batch, self.height), self.random.choice([self.dtype, torch.float32])
        return self.random.choice(
            [
                lambda: f"tile({self.tensor(*rows, width, dtype=dtype)})",
                lambda: f"tile({self.tensor(*rows, width)})",
                lambda: f"per_row(tanh({self.statistic or self.tensor(*rows, dtype=dtype)} / 64))",
                lambda: f"per_column({self.tensor(self.random.choice([width, head]), dtype=dtype)})",
                lambda: f"table({self.tensor(self.height, head, dtype=dtype)})",
                lambda: f"table({self.tensor(9, head, dtype=dtype)}, {self.indices(9)})",
                lambda: f"per_group({self.tensor(*rows, width // head)}, {head})",
            ]
        )()

    def result(self, x):
        statistic = self.random.choice(STATISTICS)
        # Errors are judged against the result's size, and the least of many magnitudes is all rounding error.
        size = f"abs({x}) + 1" if statistic == "min" else f"abs({x})"
        return self.random.choice(
            [
                lambda: f"store({x})",
                lambda: f"store({x})",
                lambda: f"store({x}, dtype=fp32)",
                lambda: f"store(pairs({x})[1])",
                lambda: f"store(group_{statistic}({x}, {self.head}))",
                lambda: (
                    f"accumulate({x}, into={self.tensor(*self.batch, self.height, self.width)})"
                    if not self.batch
                    else f"store({x})"
                ),
                lambda: f"row_{statistic}({size} + column_index() % 2)",
                lambda: f"column_{statistic}({size} + row_index() % 2)",
                lambda: f"group_{statistic}({x}, {self.head})",
                lambda: f"pick({x}, {self.indices(self.width)})",
            ]
        )()


class MixedProgram(RandomProgram):
    """Here whole rows, payloads, ragged groups, broadcasts, dropout and every kind of mainloop meet too."""

    def open(self, largest):
        choose, rows, width, depth = self.random, (*self.batch, self.height), self.width, self.size(largest, 8)
        self.statistic, spread = None, depth**-0.5
        if choose.random() < 0.5:
            return super().open(largest)

        def left():
            return self.tensor(*rows, depth, operand=True)

        def weight(*experts):
            dense = (torch.randn(*experts, width, depth, generator=self.generator) * spread).to(self.device, self.dtype)
            plain = self.dtype == torch.float32 or choose.random() < 0.5
            return self.add_input(dense if plain else quantize(dense, "int8", "channel"))

        headers = [
            lambda: f"gemm({left()}, {weight()}.T)",
            lambda: f"gemm({left()}, {weight(3)}.mT, experts={self.indices(3)})",
            lambda: f"gemm(2 * {left()}, {weight()}.T)",
            lambda: f"tiles({self.tensor(*rows, width)})",
            lambda: f"combine({self.tensor(*rows, 2, width)}, {self.tensor(*rows, 2)})",
        ]
        self.lines.append(f"with {choose.choice(headers)()} as acc0:")
        return ["acc0"]

    def exact(self, x):
        """A value with ties, which no rounding reorders. It lies in the registers as `x` does."""
        keys = f"floor(tile({self.tensor(*self.batch, self.height, self.width)}) * 4) + 0 * {x}"
        return self.random.choice([keys, keys, f"cast({keys}, int64)"])

    def seed(self):
        return self.add_input(torch.randint(2**40, (1,), generator=self.generator).to(self.device))

    def expression(self, tiles):
        choose, (x, y), rows = self.random, self.random.choices(tiles, k=2), (*self.batch, self.height)
        statistic = choose.choice(STATISTICS[1:])
        if choose.random() < 0.3:
            return super().expression(tiles)
        return choose.choice(
            [
                lambda: f"{x} + tanh(row_{statistic}({y}))",
                lambda: f"{x} + tanh(row_{statistic}(pairs({y})[0]) * {self.tensor(*rows)})",
                lambda: f"{x} + tanh(row_{statistic}(group_max({y}, {self.head})))",
                lambda: f"{x} + exp({y} - row_max({y})) / row_sumexp({y})",
                lambda: f"{x} + tanh(row_expectation({y}, {x}) - row_logsumexp({y}))",
                lambda: f"{x} + tanh(pick({y}, row_argmax({self.exact(x)})))",
                lambda: f"{x} + table({self.tensor(self.width, self.head)}, row_argmin({self.exact(y)}))",
                lambda: f"{x} + tanh(group_expectation({y}, {x}, {self.ragged()}))",
                lambda: f"{x} + tanh(group_{statistic}({y}, {self.ragged()}))",
                lambda: f"dropout({x}, 0.25, {self.seed()})",
                lambda: f"interleave(dropout(pairs({x})[0], 0.5, {self.seed()} + 1), pairs({y})[1])",
            ]
        )()

    def ragged(self):
        """The width of a group that nests with a head, and seldom divides a row."""
        return self.head * self.random.choice([2, 4])

    def load(self, width, head):
        choose, rows = self.random, (*self.batch, self.height)
        if choose.random() < 0.4:
            return super().load(width, head)
        some = [choose.choice([size, 1]) for size in rows]
        span = choose.choice([3, 24, 64])
        return choose.choice(
            [
                lambda: f"tile({self.tensor(*some, width)})",
                lambda: f"tile(1 + {self.tensor(*some, width)})",
                lambda: f"per_row(dropout({self.tensor(*rows)}, 0.5, {self.seed()}))",
                lambda: f"table({self.tensor(5, head)}, row_index() // 3 % 5)",
                lambda: f"per_group({self.tensor(*some, -(-width // span))}, {span})",
            ]
        )()

    def result(self, x):
        choose, rows = self.random, (*self.batch, self.height)
        if choose.random() < 0.35:
            return super().result(x)
        span = choose.choice([self.ragged(), 260, 300])
        axis, run, more = choose.choice(
            [
                ("row", self.width, ""),
                ("column", self.height, ""),
                ("group", self.width % span or span, f", {span}"),
            ]
        )
        top = f"{min(choose.randint(1, 3), run)}, {choose.random() < 0.5}"

        def in_place():
            target = self.add_input(torch.randn(*rows, self.width, generator=self.generator).to(self.device))
            return f"store({x} + tanh(row_mean(tile({target}) * {x})), into={target})"

        return choose.choice(
            [
                lambda: f"{axis}_sumexp({x}{more})",
                lambda: f"{axis}_expectation({x}, abs({x}) + 1{more})",
                lambda: f"{axis}_{choose.choice(['mean', 'var', 'max'])}(abs({x}) + row_index() % 2{more})",
                lambda: f"{axis}_arg{choose.choice(['max', 'min'])}({self.exact(x)}{more})",
                lambda: f"{axis}_topk({self.exact(x)}{more}, {top})[{choose.randint(0, 1)}]",
                lambda: f"store(group_max({x}, {self.ragged()}) + tanh(row_mean({x})))",
                in_place,
            ]
        )()
