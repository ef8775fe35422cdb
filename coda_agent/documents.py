"""YAML 1.2 with line numbers, so that every complaint about a file names its place."""

import difflib
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from coda_agent.errors import InputError

MAX_CHARACTERS = 256 * 1024
MAX_DEPTH = 16
MAX_NODES = 10_000
_FALSE_SPACE = re.compile(r"(?m)(?:^ *-?|:)([^\S\x00-\x7f])")  # where YAML needs a plain one


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the near ones, or else all of them."""
    by_folded = {name.casefold(): name for name in known}
    if near := difflib.get_close_matches(word.casefold(), by_folded):
        return "did you mean " + " or ".join(f"`{by_folded[name]}`" for name in near) + "?"
    return "expected one of: " + ", ".join(by_folded.values()) if by_folded else "there are none"


@dataclass(frozen=True)
class Entry:
    """A value in the file. It is read on demand, at the type expected there, so an alias is never expanded blindly."""

    node: Any
    origin: str
    label: str
    line: int

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.origin}:{self.line}: {cause}")

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, nodes.MappingNode)

    @property
    def is_number(self) -> bool:
        return self._is("int") or self._is("float")

    @property
    def is_null(self) -> bool:
        return self._is("null")

    @property
    def text_line(self) -> int:
        """The line at which a string's own text starts: for `key: |`, the next."""
        return int(self.node.start_mark.line) + (2 if self.node.style in ("|", ">") else 1)

    def text(self) -> str:
        if not isinstance(self.node, nodes.ScalarNode) or self.is_null:
            raise self.expected("text")
        try:  # JSON, which is YAML, escapes some characters as two halves
            return str(self.node.value).encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            raise self.error(f"{self.label} holds a `\\u` escape that is only half of a character") from None

    def number(self) -> int | float:
        if not self.is_number:
            raise self.expected("a number")
        try:
            return YAML(typ="safe", pure=True).constructor.construct_object(self.node)
        except Exception:  # a tag can call any text a number, and the library then fails in many ways
            raise self.expected("a number") from None

    def integer(self, least: int = -(2**63)) -> int:
        value = self.number() if self.is_number else None
        if not isinstance(value, int):
            raise self.expected("a whole number")
        if not least <= value < 2**63:
            raise self.expected(f"at least {least}" if value < least else "below 2^63")
        return value

    def boolean(self) -> bool:
        if not self._is("bool"):
            raise self.expected("true or false")
        return self.text().lower() == "true"

    def items(self) -> list["Entry"]:
        """The entries of a list. A single value stands for a list of one."""
        if not isinstance(self.node, nodes.SequenceNode):
            return [self]
        return [self._child(node, f"an entry of {self.label}", node) for node in self.node.value]

    def mapping(self, keys: Collection[str] | None = None, required: Collection[str] = ()) -> dict[str, "Entry"]:
        if not self.is_mapping:
            raise self.expected("a mapping of `key: value`")
        entries: dict[str, Entry] = {}
        for key_node, node in self.node.value:
            key = self._child(key_node, f"a key of {self.label}", key_node).text()
            entry = self._child(node, f"`{key}`", key_node)
            if key in entries:
                raise entry.error(f"`{key}` is repeated; it is also at line {entries[key].line}")
            if keys is not None and key not in keys:
                raise entry.error(f"unknown key `{key}` in {self.label}; {suggest(key, keys)}")
            entries[key] = entry
        for key in required:
            if key not in entries:
                raise self.error(f"{self.label} lacks the key `{key}`")
        return entries

    def _child(self, node: Any, label: str, place: Any) -> "Entry":
        return Entry(node, self.origin, label, place.start_mark.line + 1)

    def _is(self, tag: str) -> bool:
        return isinstance(self.node, nodes.ScalarNode) and self.node.tag == f"tag:yaml.org,2002:{tag}"

    def expected(self, wanted: str) -> InputError:
        if isinstance(self.node, nodes.ScalarNode):
            found = "empty" if self.is_null else f"`{self.node.value[:60]}`"
            found += " in quotes, which make it text" if self.node.style in ("'", '"') and self._is("str") else ""
        else:
            found = "a mapping" if self.is_mapping else "a list"
        return self.error(f"{self.label} must be {wanted}, but is {found}")


def read_document(text: str, origin: str, label: str = "the file") -> Entry:
    """The root of a document. `origin` names the file in errors, and `label` its content."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{origin}: a YAML file may have {MAX_CHARACTERS:,} characters, and this has {len(text):,}")
    reached = 0
    try:
        with warnings.catch_warnings(action="ignore"):  # as of an anchor that is set twice, which YAML allows
            for event in _bounded(YAML(typ="safe", pure=True).parse(text), origin):
                reached = event.end_mark.line
            root = YAML(typ="safe", pure=True).compose(text)
    except InputError:
        raise
    except MarkedYAMLError as error:
        raise _malformed(error, text, origin) from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(f"{origin}:{line}: YAML does not allow the character U+{error.character:04X}") from None
    except Exception as error:  # the library leaves some mistakes to an assertion, or to a built-in such as chr
        lines = text.split("\n")[: reached + 1]
        raise InputError(f"{origin}:{len(lines)}: not valid YAML: {error}, near `{lines[-1].strip()[:60]}`") from None
    if root is None:
        raise InputError(f"{origin}:1: the file is empty")
    return Entry(root, origin, label, root.start_mark.line + 1)


def _bounded(parsed: Iterable[Any], origin: str) -> Iterator[Any]:
    """Bounds the nesting, and the number of values with every alias expanded, before any tree is built."""
    count = 0
    open_collections: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in parsed:
        place = f"{origin}:{event.start_mark.line + 1}"
        if isinstance(event, events.CollectionStartEvent):
            open_collections.append((event.anchor, count))
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start = open_collections.pop()
            anchored[anchor] = count - start
        if isinstance(event, events.NodeEvent):
            if isinstance(event, events.AliasEvent) and any(event.anchor == name for name, _ in open_collections):
                raise InputError(f"{place}: `*{event.anchor}` is inside what it repeats")
            count += anchored.get(event.anchor, 1) if isinstance(event, events.AliasEvent) else 1
        if len(open_collections) > MAX_DEPTH:
            raise InputError(f"{place}: a YAML file may nest {MAX_DEPTH} levels deep")
        if count > MAX_NODES:
            raise InputError(f"{place}: a YAML file may hold {MAX_NODES:,} values, counting what aliases repeat")
        yield event


def _malformed(error: Any, text: str, origin: str) -> InputError:
    mark = error.problem_mark or error.context_mark
    cause = str(error.problem)
    if error.context and error.context_mark:
        cause += f" ({error.context} that starts at line {error.context_mark.line + 1})"
    line = "".join(text.split("\n")[mark.line : mark.line + 1])
    if space := _FALSE_SPACE.search("\n".join(text.split("\n")[: mark.line + 1])):
        number = text.count("\n", 0, space.start()) + 1
        cause += f"; line {number} has a {unicodedata.name(space[1], 'line break').lower()} in place of a plain space"
    elif line.startswith("```"):
        cause += "; remove the code fence"
    elif "\t" in line[: mark.column + 1]:
        cause += "; indent with spaces, not tabs"
    elif "{" in line and line[mark.column : mark.column + 1] == "[":
        cause += '; inside braces a type needs quotes: {type: "bf16[M, K]"}'
    return InputError(f"{origin}:{mark.line + 1}: not valid YAML: {cause}")
