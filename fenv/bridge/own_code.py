"""A digest of the user's own code, and of the data that it reads. Playing does not show an edit to a rare reward.

A run knows a simulator and a curriculum by this digest, and refuses to resume after an edit. An edit outside it is
missed, unless it shows in a simulator's seeded steps or in a finished run's score.

The user's own code is their classes and functions, with the data that those read: globals, closures, defaults, the
arguments of a `partial`, and the attributes that a constructor makes from its arguments. Data means numbers, text,
NumPy arrays, and containers and dataclasses of them. These are outside it:

- Comments, and `render`, `describe`, `close` and the methods that only they use.
- Data files, installed packages, and what is reached through a module or through any other object, such as `config.PAY`
  after `import config`.
- Data that the code itself assigns or changes, such as a log, a counter or a level. That holds for the whole of a dict.
- Absolute paths, `num_envs`, `render_mode`, and attributes that come from a seed or from random numbers.
- The data, and a simulator's code, under another minor version of Python.

A list or an array that something else fills, such as a callback, counts as data, so it must be created again before a
resume. Folders of formats 1 to 3 hold no record of their code until they have resumed once.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import inspect
import numbers
import os
import re
import sys
import sysconfig
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, Iterable, Iterator, NamedTuple

import numpy as np

from .introspection import layers, with_nested

_OURS = ("fenv", "fenv_agents", __name__.partition(".")[0])  # under another Python, this package has another name
_NOT_PLAYED = {"render", "describe", "close"}
_NO_PART_OF_A_TASK = {"metadata", "render_fps", "render_mode", "num_envs", "num_workers"}
_CONSTRUCTORS = ("__init__", "__post_init__")
_MUTATORS = re.compile(r"(append|extend|pop)(left)?|add|clear|discard|fill|insert|remove|setdefault|sort|update")
_CHANGE_ARGUMENTS = {"shuffle", "copyto", "heappush", "heappop"}
# What a constructor makes from these differs from one copy of a task to the next, or is a buffer.
_UNSTEADY = re.compile(r".*(random|rng|seed).*|(date)?time|uuid\d?|tempfile|mk[ds]temp|getpid|(zeros|empty)(_like)?")
_ITEM_WRITES = {"STORE_SUBSCR": 2, "DELETE_SUBSCR": 2, "STORE_SLICE": 3}  # how deep in the stack their object is
_FILLERS = ("NOP", "EXTENDED_ARG")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


def identify(task: Any) -> dict[str, str]:
    """Of a task and its wrappers, or of a callable. Bytecode changes with Python, so the name has its version."""
    functions, named = _reached_from(layers(task))
    words = [_word(op) for function in functions for op in _instructions(function.__code__)]
    digest = hashlib.sha256(repr(words + _Reading(functions).constants(named)).encode()).hexdigest()[:12]
    return {"code in Python {}.{}".format(*sys.version_info): digest}


def class_constants(owner: type) -> list[Any]:
    """The data in the body of a class, apart from the defaults of its fields."""
    fields = getattr(owner, "__dataclass_fields__", ())
    named = [(name, value) for name, value in _members(owner) if name in vars(owner) and name not in fields]
    reading = _Reading(_reached_from([owner])[0])
    # Libraries keep private notes on their subclasses.
    return reading.constants((name, value) for name, value in named if name[0] != "_" or name in reading.attributes)


def _reached_from(owners: list[Any]) -> tuple[list[FunctionType], list[tuple[str, Any]]]:
    """The user's functions that these hold or name, and all that those read from outside, by name."""
    pending = list(owners)
    named = []
    for owner in owners:
        held = sorted(getattr(owner, "__dict__", {}).items())
        pending += [value for _, value in held if isinstance(value, (FunctionType, functools.partial))]
    seen: dict[int, Any] = {}
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, (numbers.Number, str)):
            continue
        seen[id(value)] = value
        if isinstance(value, (tuple, list, dict)):
            parts = value.values() if isinstance(value, dict) else value
            pending += [part for part in parts if isinstance(part, (FunctionType, functools.partial, type, tuple))]
        else:
            found = _named_by(value, any(value is owner for owner in owners))
            named += found
            pending += [part for _, part in found]
    return [value for value in seen.values() if _is_users(value)], named


def _named_by(value: Any, is_owner: bool) -> list[tuple[str, Any]]:
    if isinstance(value, functools.partial):
        names = [*_parameters(value.func), *[""] * len(value.args)]
        return [("", value.func), *zip(names, value.args), *sorted(value.keywords.items())]
    if isinstance(value, MethodType):
        return [("", value.__func__), *_named_by(value.__self__, True)]
    if isinstance(value, (staticmethod, classmethod, property)):
        return [("", value.fget if isinstance(value, property) else value.__func__)]
    if isinstance(value, type):
        return _members(value)
    if not isinstance(value, FunctionType):
        return [("", type(value)), *_given_to(value)] if is_owner else []
    if not _is_users(value):
        return []
    positional = value.__code__.co_varnames[: value.__code__.co_argcount]
    named = [*zip(reversed(positional), reversed(value.__defaults__ or ())), *(value.__kwdefaults__ or {}).items()]
    names = [op.argval for op in _instructions(value.__code__) if op.opname == "LOAD_GLOBAL"]
    named += [(name, value.__globals__.get(name)) for name in names if name[:2] != "__"]
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is empty
            named.append((name, cell.cell_contents))
    return named


def _members(kind: type) -> list[tuple[str, Any]]:
    """Those of the user's own classes, without what only `render`, `describe` and `close` use."""
    members = [member for owner in kind.__mro__ if _is_users_class(owner) for member in vars(owner).items()]
    members = [(name, member) for name, member in members if isinstance(member, FunctionType) or name[:2] != "__"]
    codes = [(name, getattr(getattr(one, "__func__", one), "__code__", None)) for name, one in members]
    uses = [(name, used) for name, code in codes if code for op in _instructions(code) for used in _names(op)]
    aside = _closure(_NOT_PLAYED, uses)
    played = _closure({name for name, _ in members} - aside, [pair for pair in uses if pair[1] not in _NOT_PLAYED])
    return sorted((pair for pair in members if pair[0] in played), key=lambda pair: pair[0])


def _given_to(instance: Any) -> list[tuple[str, Any]]:
    """The attributes that the user's constructors made from their arguments."""
    constructors = [one for name, one in _members(type(instance)) if name in _CONSTRUCTORS and _is_users(one)]
    arguments = {name for one in constructors for name in _parameters(one)[1:]}
    statements = [statement for one in constructors for statement in _statements(one)]
    flows = [(read, written) for one in statements for read in one.reads for written in one.writes]
    unsteady = {name for flow in flows for name in flow if name in _NO_PART_OF_A_TASK or _UNSTEADY.fullmatch(name)}
    unsteady = _closure(unsteady, _aliases(statements))
    given = (arguments - unsteady) | (_closure(arguments, flows) - _closure(unsteady, flows))
    return sorted((name, value) for name, value in getattr(instance, "__dict__", {}).items() if name in given)


class _Statement(NamedTuple):
    """The names that it uses, without `self`. It `changes` the objects that have some of them."""

    reads: set[str]
    writes: set[str]
    changes: set[str]


def _statements(function: FunctionType) -> Iterator[_Statement]:
    ops = _instructions(function.__code__)
    start = 0
    for end, op in enumerate(ops, 1):
        is_last = op.opname.startswith(("STORE_", "DELETE_", "POP_TOP", "POP_JUMP", "RETURN_"))
        if is_last and not any(later.opname == "STORE_ATTR" for later in ops[end : end + 2]):
            yield _statement(ops[start:end], function.__name__ in _CONSTRUCTORS)
            start = end


def _statement(ops: list[dis.Instruction], is_constructing: bool) -> _Statement:
    def names(*kinds: str) -> set[str]:
        return {name for op in ops if op.opname.startswith(kinds) for name in _names(op)} - {"self"}

    is_in_place = any(op.opname[:7] == "INPLACE" or (op.opname, op.argrepr[-1:]) == ("BINARY_OP", "=") for op in ops)
    changes = names("STORE_GLOBAL", "STORE_DEREF", *["STORE_ATTR"] * (is_in_place or not is_constructing))
    if names("LOAD_") & _CHANGE_ARGUMENTS:
        changes |= names("LOAD_")
    for place, op in enumerate(ops):
        if op.opname in _ATTRIBUTES and _MUTATORS.fullmatch(op.argval):
            changes |= _operand(ops[:place], 1)
        elif op.opname in _ITEM_WRITES:
            loads = [one for one in ops if one.opname.startswith("LOAD_")]  # `x[i] += y` begins with x
            changes |= _leading(loads) if is_in_place else _operand(ops[:place], _ITEM_WRITES[op.opname])
    return _Statement(names("LOAD_"), names("STORE_"), changes - {"self"})


def _operand(ops: list[dis.Instruction], depth: int) -> set[str]:
    """The name of what these leave at that depth of the stack, such as `log` for `self.log[key]`."""
    start = len(ops)
    while start and depth > 0:
        start -= 1
        depth -= dis.stack_effect(ops[start].opcode, ops[start].arg)
    return _leading(ops[start:])


def _leading(ops: list[dis.Instruction]) -> set[str]:
    if len(ops) > 1 and ops[1].opname == "LOAD_ATTR":
        return _leading(ops[1:])
    return {name for op in ops[:1] for name in _names(op)}


def _aliases(statements: Iterable[_Statement]) -> list[tuple[str, str]]:
    """Pairs of names for one object, both ways round."""
    pairs = [(min(one.reads), min(one.writes)) for one in statements if len(one.reads) == len(one.writes) == 1]
    return pairs + [(second, first) for first, second in pairs]


def _closure(names: set[str], steps: list[tuple[str, str]]) -> set[str]:
    more = names | {end for start, end in steps if start in names}
    return names if more == names else _closure(more, steps)


class _Reading:
    """What some functions read and never change. Their logs, counters and levels are no part of them."""

    def __init__(self, functions: list[FunctionType]):
        statements = [statement for function in functions for statement in _statements(function)]
        changed = {name for statement in statements for name in statement.changes}
        self._variables = changed | _NO_PART_OF_A_TASK
        self._shared = _closure(changed, _aliases(statements))
        ops = [op for function in functions for op in _instructions(function.__code__) if op.argval != "get"]
        self.attributes = {op.argval for op in ops if op.opname in _ATTRIBUTES}
        self._keys: dict[str, set[str | None]] = {}  # by which each name is looked up. None stands for any
        for op, after in zip(ops, ops[1:]):
            if op.opname in ("LOAD_GLOBAL", "LOAD_DEREF", *_ATTRIBUTES):
                is_key = after.opname == "LOAD_CONST" and isinstance(after.argval, str)
                self._keys.setdefault(op.argval, set()).add(after.argval if is_key else None)

    def constants(self, named: Iterable[tuple[str, Any]], within: tuple[int, ...] = ()) -> list[Any]:
        found = (self._data(name, value, within) for name, value in named if name not in self._variables)
        return [data for data in found if data is not None]

    def _data(self, name: str, value: Any, within: tuple[int, ...]) -> Any:
        """In a form that prints alike everywhere, or None."""
        value = value.value if isinstance(value, enum.Enum) else value
        if isinstance(value, (numbers.Complex, np.bool_)):
            return complex(value)
        if isinstance(value, str):
            return None if os.path.isabs(value) else str(value)  # a folder may move
        if id(value) in within or (name in self._shared and not isinstance(value, tuple)):
            return None
        within = (*within, id(value))
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufU":
            rounded = value.astype(np.float32) if value.dtype.kind == "f" else value
            return value.shape, hashlib.sha256(rounded.tobytes()).hexdigest()
        if isinstance(value, (tuple, list, set, frozenset)):
            parts = self.constants((("", part) for part in value), within)
            return parts if isinstance(value, (tuple, list)) else sorted(map(repr, parts))
        if isinstance(value, dict):
            keys = self._keys.get(name, {None})
            items = [item for item in value.items() if None in keys or item[0] in keys]
            return sorted(map(repr, self.constants((("", item) for item in items), within)))
        if isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not isinstance(value, type)):
            held = getattr(value, "__dataclass_fields__", None) or vars(value)
            fields = [(field, getattr(value, field, None)) for field in sorted(self.attributes & held.keys())]
            return self.constants(fields, within) or None
        return None


def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters) if isinstance(function, FunctionType) else []


def _names(op: dis.Instruction) -> tuple[str, ...]:
    """Newer Pythons load two locals at once."""
    if op.opcode not in dis.hasname + dis.haslocal + dis.hasfree:
        return ()
    return op.argval if isinstance(op.argval, tuple) else (op.argval,)


def _is_users(value: Any) -> bool:
    return isinstance(value, FunctionType) and _is_outside_libraries(value.__module__, value.__code__.co_filename)


def _is_users_class(owner: type) -> bool:
    module = owner.__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module not in sys.builtin_module_names and _is_outside_libraries(module, file)


def _is_outside_libraries(module: str | None, file: str) -> bool:
    is_installed = "-packages" in file or file.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return not is_installed and str(module).partition(".")[0] not in _OURS


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [op for one in with_nested(code) for op in dis.get_instructions(one) if op.opname not in _FILLERS]


def _word(op: dis.Instruction) -> tuple[str, str]:
    """Without what a comment, a docstring, a layout or a local's name changes."""
    if op.opcode in dis.hasjrel + dis.hasjabs or isinstance(op.argval, CodeType):
        return op.opname, ""
    if isinstance(op.argval, frozenset):
        return op.opname, repr(sorted(map(repr, op.argval)))
    return op.opname, repr(op.arg if op.opcode in dis.haslocal else op.argval)
