"""Where decoders' exceptions become the engine's, and gain the name of the part at fault."""

import contextlib
from collections.abc import Iterator

from engine.errors import EngineError, InvalidRequest


def damaged(why: str) -> InvalidRequest:
    return InvalidRequest(f"the file is truncated or damaged ({why}). Send the whole file, or export it again.")


def cut_short() -> InvalidRequest:
    return damaged("it ends before its headers say it should")


def several_files() -> InvalidRequest:
    return InvalidRequest("it is several files joined end to end, and only one of them could be read. Send each alone.")


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Guards calls into a decoder. On damaged input they raise anything from SyntaxError to KeyError."""
    try:
        yield
    except EngineError:
        raise
    except Exception as error:
        why = getattr(error, "strerror", None) or str(error)
        raise damaged(str(why).strip()[:120] or type(error).__name__) from error


@contextlib.contextmanager
def blaming(where: str) -> Iterator[None]:
    """Names the part in each InvalidRequest that names nothing yet."""
    try:
        yield
    except InvalidRequest as error:
        if error.param is not None:
            raise
        named = type(error)(f"{where}: {error}", where)
        named.code = error.code
        raise named from error
