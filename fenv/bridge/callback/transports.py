"""How a compiled program's arrays reach Python. All of the library's use of private JAX is in this file.

`dlpack` lends the simulator XLA's own buffers, on the device they are on. `host` copies them to NumPy
and back, and so works between any two devices.
"""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import api_util as _api_util
from jax._src import config as _config
from jax._src import core as _core
from jax._src import dispatch as _dispatch
from jax._src import effects as _effects
from jax._src import xla_bridge as _xla_bridge
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir

from .. import streams

TRANSPORTS = ("auto", "dlpack", "host")

# Takes the input arrays, and the output arrays to fill.
Callback = Callable[[Sequence[Any], Sequence[Any]], None]


class _SimulatorEffect(_effects.Effect):
    """Keeps simulator calls in program order, and from being dropped or repeated.

    JAX's own ordered IO effect would do, but it is banned from vmapped while loops.
    """


EFFECT = _SimulatorEffect()
_tokens_by_thread: dict[int, dict[Any, Any]] = {}
for _allowed in (
    _effects.ordered_effects,
    _effects.shardable_ordered_effects,
    _effects.lowerable_effects,
    _effects.control_flow_allowed_effects,
    _effects.remat_allowed_effects,
    _effects.custom_derivatives_allowed_effects,
):
    _allowed.add_type(_SimulatorEffect)


def choose(wanted: str, platform: str, torch_device: str | None) -> str:
    """The transport for a program compiled for `platform`."""
    simulator_platform = (torch_device or "cpu").partition(":")[0]
    shared = platform == simulator_platform and platform in ("cpu", "cuda")
    if wanted == "dlpack" and not shared:
        raise ValueError(
            f"transport='dlpack' needs a shared device, but JAX is on {platform} and the simulator on "
            f"{simulator_platform}. Use transport='auto' or 'host'."
        )
    return "dlpack" if shared and wanted != "host" else "host"


def lower(
    ctx: Any, operands: Sequence[Any], callback: Callback, wanted: str, torch_device: str | None, names_stream: bool
) -> Any:
    """Emit one call of `callback`, chained to the previous one by the effect's token."""
    if len(ctx.module_context.platforms) != 1:
        raise ValueError("A program that calls a simulator must be compiled for one platform at a time.")
    _check_one_device_per_process(ctx.module_context.axis_context)
    _let_programs_follow_a_failure()
    token = ctx.tokens_in.get(EFFECT)
    if choose(wanted, ctx.module_context.platforms[0], torch_device) == "dlpack":
        token, *results = _lower_dlpack(ctx, token, operands, callback, torch_device, names_stream)
    else:
        token, *results = _lower_host(ctx, token, operands, callback)
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({EFFECT: token})))
    return results


def call_pure(fill: Callable[[Any, Any], None], inputs: Any, like: Any) -> Any:
    """Arrays shaped like `like`, which `fill(inputs, outputs)` writes on the host. XLA may drop or reorder the call.

    Each vmap around it adds a leading axis to every array, of length 1 for an input that it does not map.
    """
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), like)

    def on_buffers(_context: Any, outputs: Any, inputs: Any) -> None:
        fill(*jax.tree.map(lambda buffer: buffer.__array__(), (inputs, outputs)))

    def on_copies(inputs: Any, marker: Any) -> Any:
        inputs = jax.tree.map(np.asarray, inputs)
        batch = np.broadcast_shapes(*(leaf.shape[: marker.ndim] for leaf in jax.tree.leaves(inputs)))
        fill(inputs, outputs := jax.tree.map(lambda leaf: np.empty(batch + leaf.shape, leaf.dtype), shapes))
        return outputs

    return jax.lax.platform_dependent(
        inputs,
        cpu=lambda inputs: buffer_callback(on_buffers, shapes, vmap_method="expand_dims")(inputs),
        default=lambda inputs: jax.pure_callback(on_copies, shapes, inputs, np.int32(0), vmap_method="expand_dims"),
    )


def _check_one_device_per_process(axes: Any) -> None:
    """XLA crashes on partitioning a callback, and two devices would both step this process's simulator."""
    if (mesh := getattr(axes, "mesh", None)) is None:
        is_alone = getattr(axes, "num_devices", 1) == 1
    else:
        has_one_each = mesh.size <= jax.process_count() and jax.local_device_count() == 1
        is_alone = (mesh.size == 1 or has_one_each) and set(axes.manual_axes) == set(mesh.axis_names)
    if not is_alone:
        raise ValueError(
            "This program calls a simulator from several devices: keep its inputs on one device. To use more, "
            "run one process per device, each with its own simulator, and call it inside jax.shard_map."
        )


def _lower_host(ctx: Any, token: Any, operands: Sequence[Any], callback: Callback) -> Sequence[Any]:
    avals = ctx.avals_out

    def on_host(*inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        outputs = tuple(np.empty(aval.shape, aval.dtype) for aval in avals)
        callback(inputs, outputs)
        return outputs

    # What `io_callback` lowers to, without its detour through `device_put`.
    results, token, _ = mlir.emit_python_callback(
        ctx, on_host, token, list(operands), ctx.avals_in, avals, has_side_effect=True
    )
    return token, *results


def _lower_dlpack(
    ctx: Any, token: Any, operands: Sequence[Any], callback: Callback, torch_device: str | None, names_stream: bool
) -> Sequence[Any]:
    in_tensors = _needs_tensors(torch_device)

    def on_buffers(context: Any, outputs: Sequence[Any], _token: Any, *inputs: Any) -> None:
        if in_tensors:
            _call_with_tensors(callback, inputs, outputs[1:], context, names_stream)
        else:
            # `np.asarray` tries other protocols first, which takes several times as long.
            callback([buffer.__array__() for buffer in inputs], [buffer.__array__() for buffer in outputs[1:]])

    avals_in, avals_out = [_core.abstract_token, *ctx.avals_in], (_core.abstract_token, *ctx.avals_out)

    def call(*arguments: Any) -> Any:
        # `buffer_callback` has no ordered form, so trace it and turn a spare result into the token.
        spare = jax.ShapeDtypeStruct((0,), bool)
        unordered = buffer_callback(on_buffers, (spare, *ctx.avals_out), has_side_effect=True)
        equation = jax.make_jaxpr(unordered)(*arguments).eqns[-1]
        return equation.primitive.bind(*arguments, **{**equation.params, "result_avals": avals_out})

    inner = ctx.replace(avals_in=avals_in, avals_out=avals_out, tokens_in=mlir.TokenSet(), tokens_out=None)
    return mlir.lower_fun(call, multiple_results=True)(inner, token, *operands)


def _needs_tensors(torch_device: str | None) -> bool:
    """On the CPU, NumPy's views and copies cost a third of torch's, and so serve a torch simulator too."""
    return torch_device not in (None, "cpu")


def _call_with_tensors(
    callback: Callback, inputs: Sequence[Any], outputs: Sequence[Any], context: Any, names_stream: bool
) -> None:
    torch = sys.modules["torch"]
    inputs, outputs = ([torch.from_dlpack(buffer) for buffer in side] for side in (inputs, outputs))
    # XLA and torch queue work on different streams. The simulator is not run on XLA's, since engines such as PhysX
    # do not follow torch's current stream.
    device = inputs[0].device
    if names_stream and inputs[0].is_cuda:
        order = streams.on_stream(torch.cuda.default_stream(device), torch.cuda.ExternalStream(context.stream, device))
    else:
        order = streams.synchronized([device] if inputs[0].is_cuda else [])
    with order:
        callback(inputs, outputs)


@functools.cache
def _let_programs_follow_a_failure() -> None:
    """JAX hands each program the token of the one before. If that one failed, so would all later ones.

    For our effect alone, wait for the earlier program instead, and start from a new token. The earlier
    error still reaches whoever reads that program's results.
    """
    token_set = type(_dispatch.runtime_tokens)
    get_token_input = token_set.get_token_input

    def get_fresh_token_input(tokens: Any, effect: Any, *args: Any, **kwargs: Any) -> Any:
        if effect is EFFECT and EFFECT in tokens.current_tokens:
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                tokens.current_tokens[EFFECT].block_until_ready()
            del tokens.current_tokens[EFFECT]
        _tokens_by_thread[threading.get_ident()] = tokens.current_tokens
        return get_token_input(tokens, effect, *args, **kwargs)

    token_set.get_token_input = get_fresh_token_input  # type: ignore[method-assign, assignment]


def wait_for_calls() -> None:
    """Block until the programs that this thread launched are done. A failure among them is a warning."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError as error:
        _dispatch.runtime_tokens.clear()  # or JAX raises it again at every barrier, and at exit
        warnings.warn(f"An earlier program failed: {error}", RuntimeWarning, stacklevel=3)


def calls_are_done() -> bool:
    """Whether every program that calls a simulator has ended, whichever thread launched it. It never waits."""
    latest = [tokens.get(EFFECT) for tokens in list(_tokens_by_thread.values())]
    return all(token._buf.is_ready() for token in latest if token is not None)


def is_eager_control_flow(ctx: Any) -> bool:
    """Whether this is the program of a loop or branch outside jit, which JAX caches for good."""
    return ctx.module_context.module.operation.attributes["sym_name"].value in ("jit_scan", "jit_while", "jit_cond")


def is_tracing() -> bool:
    return not _core.trace_state_clean()


def is_locating_nan() -> bool:
    """Whether `jax_debug_nans` has found a NaN, and is running the function again to see where it arose."""
    for handled in sys._current_exceptions().values():
        error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
        while error is not None:
            if isinstance(error, _api_util.InternalFloatingPointError):
                return True
            error = error.__context__
    return False


def thread_settings() -> Callable[[], None]:
    """A function that gives another thread this one's JAX contexts, such as `jax.default_device`."""
    states: list[Any] = [state for state in _config.config._value_holders.values() if hasattr(state, "get_local")]
    values = [state.get_local() for state in states]

    def adopt() -> None:
        for state, value in zip(states, values, strict=True):
            state.set_local(value)

    return adopt


def started_devices() -> list[Any]:
    """JAX's devices, or none if asking would start it."""
    return jax.local_devices() if _xla_bridge.backends_are_initialized() else []
