"""The epilogue language: its primitives, parser, verifier, IR and PyTorch meaning."""

# Importing a module of primitives registers them.
from coda_agent.primitives import blocks, dropout, gathering, loads, maps, pairs, reductions, stores  # noqa: F401
from coda_agent.primitives.ir import Argument, Program
from coda_agent.primitives.meaning import meaning
from coda_agent.primitives.reference import editor_stubs, language_reference
from coda_agent.primitives.syntax import Syntax, parse
from coda_agent.primitives.verifier import verify

__all__ = ["Argument", "Program", "Syntax", "editor_stubs", "language_reference", "meaning", "parse", "verify"]
