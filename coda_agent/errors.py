"""The errors that reach a user. Each kind has its exit status."""


class CodaError(Exception):
    exit_status = 3


class InputError(CodaError):
    """The user's task, file or arguments are at fault."""

    exit_status = 2


class MachineError(CodaError):
    """The machine or a service failed."""


class CompilerError(CodaError):
    """A program that verifies did not compile or run. That is our bug, never its author's."""


class ProgramError(CodaError):
    """A kernel program is outside the language. Lines and columns count from 1."""

    exit_status = 1

    def __init__(self, cause: str, hint: str = "", line: int = 0, column: int = 0, text: str = "") -> None:
        super().__init__(cause, hint, line, column, text)
        self.cause, self.hint, self.line, self.column, self.text = cause, hint, line, column, text

    def __str__(self) -> str:
        lines = [f"line {self.line}: {self.cause}" if self.line else self.cause]
        if self.text:
            start = max(0, self.column - 80)
            shown = self.text[start : start + 160].replace("\t", " ")
            lines += [f"    {shown}", " " * (3 + max(1, self.column - start)) + "^"]
        return "\n".join([*lines, self.hint] if self.hint else lines)


class GuardError(ProgramError, ValueError):
    """A call's sizes or scalars are not ones that the program is known to be right for."""


def one_line(error: BaseException) -> str:
    """Any error's type, and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip()}".partition("\n")[0]
