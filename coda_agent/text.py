"""Text from users and models, on its way in and out."""

import re
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from coda_agent.errors import InputError

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error


def write_text(path: Path, text: str, *, if_taken: str = "", parents: bool = False) -> None:
    """With `if_taken`, a file that exists is left as it is, and the error gives that advice."""
    try:
        if parents:
            path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x" if if_taken else "w", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError as error:
        raise InputError(
            f"{error.filename} already exists, and is left as it is; {if_taken or 'choose another path'}"
        ) from error
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def replace_text(path: Path, text: str, keep: bool = False) -> None:
    """The file appears whole or not at all, however many processes write it or are killed. Raises OSError.

    With `keep`, a file that exists is left as it is.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid4().hex}.new")
    try:
        draft.write_bytes(text.encode())
        if keep:
            with suppress(OSError):  # the file exists, or this file system has no links
                path.hardlink_to(draft)
        if not (keep and path.exists()):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def printable(text: str) -> str:
    """The text with its control characters spelt out, so that a terminal shows them and does not obey them."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
