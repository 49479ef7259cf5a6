"""A digest of the user's own code in a task. Playing a simulator does not show an edit to a rare reward."""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import numbers
import sys
import sysconfig
from types import CodeType, FunctionType
from typing import Any, Iterator

from .introspection import layers

_OURS = ("fenv", __name__.partition(".")[0])  # under another Python, this package has another name
_NOT_PLAYED = ("render", "describe", "close")


def identify(task: Any) -> dict[str, str]:
    """Of a task and its wrappers. Bytecode changes with Python, so the name has its version."""
    chain = layers(task)
    held = [value for layer in chain for _, value in sorted(getattr(layer, "__dict__", {}).items())]
    owners = [*map(type, chain), *(value for value in held if isinstance(value, (FunctionType, functools.partial)))]
    functions, constants = _reached_from(owners)
    ops = [op for function in functions for op in _instructions(function.__code__)]
    variables = {op.argval for op in ops if op.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR")}
    words = [*map(_word, ops), *(repr(value) for name, value in constants if name not in variables)]
    digest = hashlib.sha256(repr(words).encode()).hexdigest()[:12]
    return {"code in Python {}.{}".format(*sys.version_info): digest}


def _reached_from(owners: list[Any]) -> tuple[list[FunctionType], list[tuple[str, complex]]]:
    """The user's functions that these hold or name, and the numbers that those read from outside, by name."""
    pending = [("", owner) for owner in owners]
    seen: dict[int, Any] = {}
    constants = []
    while pending:
        name, value = pending.pop()
        if isinstance(value, numbers.Complex):
            constants.append((name, complex(value)))  # NumPy's own way to print one has changed
        elif type(value) is tuple:
            pending += [(name, part) for part in value]
        elif id(value) not in seen:
            seen[id(value)] = value
            pending += _named_by(value)
    return [value for value in seen.values() if _is_users(value)], constants


def _named_by(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        return [("", part) for part in (value.func, *value.args, *value.keywords.values())]
    if isinstance(value, (staticmethod, classmethod, property)):
        return [("", value.fget if isinstance(value, property) else value.__func__)]
    if isinstance(value, type):
        members = [member for owner in value.__mro__ if _is_users_class(owner) for member in vars(owner).items()]
        played = [(name, member) for name, member in members if not any(word in name for word in _NOT_PLAYED)]
        return sorted((pair for pair in played if callable(pair[1]) or pair[0][:2] != "__"), key=lambda pair: pair[0])
    if not _is_users(value):
        return []
    defaults = (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
    names = [op.argval for op in _instructions(value.__code__) if op.opname == "LOAD_GLOBAL"]
    named = [("", default) for default in defaults] + [(name, value.__globals__.get(name)) for name in names]
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            named.append((name, cell.cell_contents))
    return named


def _is_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and _is_outside_libraries(value.__module__, value.__code__.co_filename)


def _is_users_class(owner: type) -> bool:
    module = owner.__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module not in sys.builtin_module_names and _is_outside_libraries(module, file)


def _is_outside_libraries(module: str | None, file: str) -> bool:
    is_installed = "-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return not is_installed and str(module).partition(".")[0] not in _OURS


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from (op for op in dis.get_instructions(code) if op.opname not in ("NOP", "EXTENDED_ARG"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _word(op: dis.Instruction) -> tuple[str, str]:
    """Without what a comment, a docstring, a layout or a local's name changes."""
    if op.opcode in dis.hasjrel + dis.hasjabs or isinstance(op.argval, CodeType):
        return op.opname, ""
    if isinstance(op.argval, frozenset):
        return op.opname, repr(sorted(map(repr, op.argval)))
    return op.opname, repr(op.arg if op.opcode in dis.haslocal else op.argval)
