"""The error that export raises, and how another exception becomes a few lines of it."""

import importlib.util
import linecache
import sys
import textwrap
import traceback
from typing import Any

# Frames in these packages are machinery. The line to show is the model's own.
_MACHINERY = {"pplaunch", "torch", "sympy", *sys.stdlib_module_names}


class ExportError(Exception):
    """A model could not be exported. The message names the cause and what to try."""


def require(*packages: str) -> None:
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    if missing:
        raise ExportError(
            f"export needs {' and '.join(missing)}, which {sys.executable} lacks. Run "
            "`pip install 'pplaunch[export]'` there, or name another Python in PYTHON_EXEC."
        )


def summary(error: BaseException) -> str:
    """The type and the first line, since torch's messages go on for pages."""
    first = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {textwrap.shorten(first, 300)}".removesuffix(": ")


def explain(what: str, error: BaseException, advice: str, model: Any = None) -> ExportError:
    """Says what failed, in which of the model's modules, at which line, and what to try."""
    names = {} if model is None else {id(part): name for name, part in model.named_modules()}
    module: list[str] = []
    place: list[str] = []
    for frame, number in traceback.walk_tb(error.__traceback__):
        owner = frame.f_locals.get("self")
        if id(owner) in names:
            module = [f"  in {names[id(owner)] or 'the top module'} ({type(owner).__name__})"]
        path = frame.f_code.co_filename
        source = linecache.getline(path, number).strip()
        if source and frame.f_globals.get("__name__", "").partition(".")[0] not in _MACHINERY:
            place = [f"  at {path}:{number}", f"    {source}"]
    return ExportError("\n".join([f"{what}: {summary(error)}", *module, *place, advice]).strip())
