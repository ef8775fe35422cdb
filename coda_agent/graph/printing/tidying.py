"""Lays out a program's text: names for the sizes and views that it repeats, and lines that fit a page."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping

from coda_agent.graph.printing.names import Names

PAGE = 100
_WORTH_A_NAME = 30  # characters that a view takes up in all


def tidied(source: str, sizes: Mapping[str, str], names: Names) -> str:
    """`sizes` has the text of each size that has a name."""
    (function,) = ast.parse(source).body
    assert isinstance(function, ast.FunctionDef)
    names.reserve(node.id for node in ast.walk(function) if isinstance(node, ast.Name))
    _name_sizes(function, sizes, names)
    _name_views(function, names)
    head = _wrapped("def kernel(", [parameter.arg for parameter in function.args.args], "):", "")
    source = "".join(f"{line}\n" for line in (head, *_lines(function.body, "    ")))
    return re.sub(r"(?<![\w.])([1-9])(0{5,})\.0\b", lambda big: f"{big[1]}e{len(big[2])}", source)


class _Naming(ast.NodeTransformer):
    def __init__(self, text: str, name: str) -> None:
        self.text, self.name = text, name

    def visit(self, node: ast.AST) -> ast.AST:
        found = isinstance(node, ast.expr) and ast.unparse(node) == self.text
        return ast.Name(self.name) if found else self.generic_visit(node)


def _name_sizes(function: ast.FunctionDef, sizes: Mapping[str, str], names: Names) -> None:
    """The longest go first, since `w.shape[0] // 2` may have one name and `w.shape[0]` another."""
    texts = {name: ast.unparse(ast.parse(text)) for name, text in sizes.items()}
    named = {}
    for wish, text in sorted(texts.items(), key=lambda entry: -len(entry[1])):
        parts = (node for node in ast.walk(function) if isinstance(node, ast.Subscript | ast.BinOp))
        if sum(ast.unparse(part) == text for part in parts) > 1:
            named[text] = names.new(wish, f"{wish}_size")
            _Naming(text, named[text]).visit(function)
    function.body[:0] = [ast.parse(f"{named[text]} = {text}").body[0] for text in sorted(named)]


def _name_views(function: ast.FunctionDef, names: Names) -> None:
    for text, count in Counter(map(ast.unparse, _views(function))).items():
        at = next((at for at, line in enumerate(function.body) if text in map(ast.unparse, _views(line))), None)
        if at is not None and count > 1 and count * len(text) > _WORTH_A_NAME:
            name = names.new(f"{_root(ast.parse(text, mode='eval').body)}_{'part' if '[' in text else 'view'}")
            for statement in function.body[at:]:
                _Naming(text, name).visit(statement)
            function.body.insert(at, ast.parse(f"{name} = {text}").body[0])


def _root(node: ast.AST) -> str:
    """The name of the tensor, if the node is a view of one."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(attr="shape"):
            return ""
        case ast.Attribute(value=inner) | ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(value=inner)):
            return _root(inner)
    return ""


def _views(node: ast.AST) -> Iterator[ast.AST]:
    if not _root(node):
        for child in ast.iter_child_nodes(node):
            yield from _views(child)
    elif not isinstance(node, ast.Name):
        yield node


def _lines(statements: list[ast.stmt], indent: str) -> Iterator[str]:
    for statement in statements:
        match statement:
            case ast.With(items=[ast.withitem(ast.Call() as call, ast.expr() as target)]):
                yield _call("with ", call, f" as {ast.unparse(target)}:", indent)
                yield from _lines(statement.body, indent + "    ")
            case ast.Return(ast.Tuple(results)):
                line = f"{indent}return {', '.join(map(ast.unparse, results))}"
                yield line if len(line) <= PAGE else _wrapped("return (", list(map(ast.unparse, results)), ")", indent)
            case ast.Assign([target], ast.Call() as call):
                yield _call(f"{ast.unparse(target).strip('()')} = ", call, "", indent)
            case ast.Expr(ast.Call() as call):
                yield _call("", call, "", indent)
            case _:
                yield indent + ast.unparse(statement)


def _call(before: str, call: ast.Call, after: str, indent: str) -> str:
    arguments = [ast.unparse(argument) for argument in (*call.args, *call.keywords)]
    return _wrapped(f"{before}{ast.unparse(call.func)}(", arguments, f"){after}", indent)


def _wrapped(opening: str, items: list[str], closing: str, indent: str) -> str:
    if len(line := f"{indent}{opening}{', '.join(items)}{closing}") <= PAGE:
        return line
    inner = f"{indent}    {', '.join(items)}\n"
    inner = inner if len(inner) <= PAGE else "".join(f"{indent}    {item},\n" for item in items)
    return f"{indent}{opening}\n{inner}{indent}{closing}"
