"""The kinds of mainloop, each with its PyTorch meaning."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from coda_agent.primitives.ir import Mainloop, Reader, Term, View


@dataclass(frozen=True)
class Product(Mainloop):
    """Each accumulator is a sum of matrix products."""

    name = "gemm"
    sums: tuple[tuple[Term, ...], ...]
    batch: int = 1

    def meaning(self, reader: Reader, accumulator: int) -> Tensor:
        first, *others = (self.multiply(reader, term) for term in self.sums[accumulator])
        return sum(others, first)

    def multiply(self, reader: Reader, term: Term) -> Tensor:
        return reader.read(term.left) @ reader.read(term.right)

    def up_to(self, k: int) -> "Product":
        """With only the first `k` of each term's K."""

        def cut(term: Term) -> Term:
            return Term(term.left.then("slice", 2, 0, k, 1), term.right.then("slice", 1, 0, k, 1))

        return replace(self, sums=tuple(tuple(map(cut, terms)) for terms in self.sums))


@dataclass(frozen=True)
class RoutedProduct(Product):
    """A product in which each row takes the right operands of its own expert."""

    ids: View = field(kw_only=True)  # [rows]

    @property
    def expert_count(self) -> int:
        return self.terms[0].right.shape[0]

    @property
    def operands(self) -> list[View]:
        return [self.ids, *super().operands]

    def multiply(self, reader: Reader, term: Term) -> Tensor:
        left, ids = reader.read(term.left)[0], reader.read(self.ids)
        result, sharers = left.new_zeros(len(ids), term.right.shape[2]), len(ids) // max(len(left), 1)
        for expert in ids[(ids >= 0) & (ids < self.expert_count)].unique().tolist():
            rows = (ids == expert).nonzero()[:, 0]
            result[rows] = left[rows // sharers] @ reader.weight(term.right, expert)
        return result


@dataclass(frozen=True)
class Combine(Mainloop):
    """The one accumulator is the weighted sum of what a token's experts gave."""

    name = "combine"
    accumulator_count = 1
    rows: View  # [M, k, N]
    weights: View | None  # [M, k]

    @property
    def operands(self) -> list[View]:
        return [self.rows, self.weights] if self.weights else [self.rows]

    def meaning(self, reader: Reader, accumulator: int) -> Tensor:
        rows = reader.read(self.rows)
        return (rows * reader.read(self.weights)[..., None] if self.weights else rows).sum(1)


@dataclass(frozen=True)
class Tiles(Mainloop):
    """No loop and no accumulator: the epilogue loads all that it needs."""

    name = "tiles"
    tensors: tuple[View, ...]  # whose tiles `with` names
