"""Whether an env can report success, read off its code.

JAX fixes the keys of `info` before the first step, and a trial never sees a flag that is set only at the goal.
"""

from __future__ import annotations

import contextlib
import dis
from types import CodeType, FunctionType
from typing import Any, Sequence

from ...bridge.introspection import layers, with_nested
from .info import SUCCESS_KEYS


def writes_success(env: Any) -> bool:
    """Whether `step`, or a function of the same project that it names, puts a success key into an `info`."""
    chain = layers(env)
    packages = {cls.__module__.partition(".")[0] for layer in chain for cls in type(layer).__mro__}
    pending = _attributes(chain, "step")
    seen = set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or function in seen:
            continue
        seen.add(function)
        if "-packages" in function.__code__.co_filename and str(function.__module__).split(".")[0] not in packages:
            continue
        for code in with_nested(function.__code__):
            ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
            loaded: list[Any] = []
            for place, op in enumerate(ops):
                loaded = _loaded_by(op, code, function, [*loaded, *chain])
                if any(_is_info_key(value, ops, place, code) for value in loaded):
                    return True
                pending += loaded
    return False


def _loaded_by(op: dis.Instruction, code: CodeType, function: FunctionType, owners: list[Any]) -> list[Any]:
    """What an instruction may load, as far as that shows without running anything."""
    if op.opcode in dis.hasconst:
        return [code.co_consts[op.arg or 0]]
    if op.opname == "LOAD_GLOBAL":
        return [function.__globals__.get(op.argval)]
    if op.opname == "LOAD_DEREF":
        with contextlib.suppress(KeyError, ValueError):
            return [dict(zip(function.__code__.co_freevars, function.__closure__ or ()))[op.argval].cell_contents]
    return _attributes(owners, op.argval) if op.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") else []


def _attributes(owners: Sequence[Any], name: str) -> list[Any]:
    """Every definition of the name, since `super()` reaches those that are overridden."""
    holders = [holder for owner in owners for holder in (owner, *type(owner).__mro__)]
    found = [vars(holder)[name] for holder in holders if name in getattr(holder, "__dict__", ())]
    return [value.__func__ if isinstance(value, (staticmethod, classmethod)) else value for value in found]


def _is_info_key(value: Any, ops: list[dis.Instruction], place: int, code: CodeType) -> bool:
    """Whether the value that `ops[place]` loads is a success key on its way into `info`, and no mere word."""
    names = value if type(value) is tuple else (value,)
    if ops[place].opname == "RETURN_CONST" or not any(type(name) is str and name in SUCCESS_KEYS for name in names):
        return False
    statement = _rest_of_statement(ops[place + 1 :])
    following = statement[0].opname
    last = statement[-1]
    if following == "STORE_SUBSCR":  # info[key] = ...
        return any("info" in str(op.argval) for op in ops[max(place - 2, 0) : place])
    if type(value) is tuple:  # {key: ..., other: ...}, dict(key=...) or update(key=...)
        are_keywords = "KW" in ops[place].opname + following and not {"dict", "update"}.isdisjoint(code.co_names)
        is_key = following == "BUILD_CONST_KEY_MAP" or are_keywords
    else:  # {key: ...}
        is_key = following.startswith(("LOAD", "PUSH")) and any(op.opname == "BUILD_MAP" and op.arg for op in statement)
    return is_key and (last.opname in ("RETURN_VALUE", "POP_TOP") or "info" in str(last.argval))


def _rest_of_statement(ops: list[dis.Instruction]) -> list[dis.Instruction]:
    for place, op in enumerate(ops):
        drops_result = op.opname == "POP_TOP" and ops[place - 1].opname.startswith("CALL")
        if drops_result or op.opname.startswith(("STORE", "RETURN")):
            return ops[: place + 1]
    return ops
