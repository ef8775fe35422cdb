"""The rules, in the order in which they are applied. Above each stand its identity and its condition."""

from collections.abc import Callable
from dataclasses import dataclass

from coda_agent.graph.algebra import rewrite
from coda_agent.graph.nodes import Graph, Narrow, Node
from coda_agent.graph.rules import padding, products, softmax, statistics
from coda_agent.graph.rules.activations import cheapen_activations
from coda_agent.graph.rules.identities import simplify
from coda_agent.graph.rules.slices import join_slices, slice_products
from coda_agent.graph.rules.staging import stage_reductions


@dataclass(frozen=True, eq=False)
class Rule:
    """An `optional` one can make a plan worse, and is tried both ways. A cautious program `moves_rounding` by none."""

    apply: Callable[[Graph, Narrow], Graph]
    optional: bool = False
    moves_rounding: bool = False


def _at_each_node(rule: Callable[[Node], Node | None]) -> Callable[[Graph, Narrow], Graph]:
    return lambda graph, _: rewrite(graph, rule)


RULES = (
    # The patterns in `identities`.
    Rule(_at_each_node(simplify)),
    # cat(a, 0) + cat(0, b) = cat(a, b).
    Rule(_at_each_node(join_slices)),
    # argmax(f(z - r)) = argmax(z), and likewise topk, for an increasing f and a statistic r of z's row.
    Rule(_at_each_node(statistics.rank_early)),
    # f(z, r)[label] = f(z[label], r), where r is a statistic of z's row.
    Rule(_at_each_node(statistics.pick_early)),
    Rule(_at_each_node(simplify)),
    # sum(softmax(z) * (y * r + s)) = expectation(z, y) * r + s, where r and s have one value a row.
    Rule(_at_each_node(softmax.weigh_by_softmax), optional=True, moves_rounding=True),
    # cat(a, b) @ w = a @ w[:k] + b @ w[k:], and x @ cat(v, w) = cat(x @ v, x @ w), where there is no batch.
    Rule(_at_each_node(products.unpack_operands), optional=True),
    # (x * r) @ w = (x @ w) * r, where r has one value a row, and x is an input or r waits for a reduction.
    Rule(_at_each_node(products.defer_scales), optional=True, moves_rounding=True),
    # sum(z, (i, j)) = sum(sum(z, j), i), where no one primitive reduces both.
    Rule(lambda graph, _: stage_reductions(graph)),
    # sum(z * r) = sum(z) * r, and max(f(z)) = f(max(z)) for an increasing f, where it would wait for a reduction.
    Rule(_at_each_node(statistics.reduce_early), optional=True, moves_rounding=True),
    # (x @ w)[:, s] = x @ w[:, s], and (x @ w).T = w.T @ x.T, where a block cannot take that view on chip.
    Rule(slice_products, optional=True),
    # a @ (r * x) = (a * r.T) @ x, where r has one value a row, x is an input, and a is narrow and comes from a product.
    Rule(_at_each_node(products.scale_the_narrower), optional=True, moves_rounding=True),
    # a @ b + c @ d is one accumulator, where the products have the same rows, dtype and experts. With an
    # adapter among them, it always is.
    Rule(_at_each_node(products.join_adapters)),
    Rule(_at_each_node(products.join_sums), optional=True),
    # sum(a @ b) = a @ sum(b), where the sum is over all rows or all columns, and only linear maps lie between.
    Rule(_at_each_node(products.drop_products), optional=True, moves_rounding=True),
    # y - logsumexp(z) = (y - max(z)) - log(sumexp(z)), where a mask or a bias may put all of z far from 0.
    Rule(_at_each_node(softmax.subtract_maximum)),
    Rule(_at_each_node(simplify)),
    # 0.5 * x * (1 + tanh(...)) = gelu_tanh(x), and the like. An activation and its derivative share their gate.
    Rule(lambda graph, _: cheapen_activations(graph)),
    # max(pad(z)) = max(z) for each group, and the like, where the padding only fills a last group and changes nothing.
    Rule(_at_each_node(padding.drop_padding), optional=True),
    # This comes last, since any change beneath a reduction undoes the transpose that staging gave it.
    Rule(lambda graph, _: stage_reductions(graph)),
)
