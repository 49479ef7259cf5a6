"""The JAX primitive for a simulator call. It is written for one env, and gathers every vmap around it."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ..spec import Operation, Spec
from . import handle, lifetime, transports


@dataclasses.dataclass(frozen=True)
class _Call:
    operation: Operation
    num_envs: int
    torch_device: str | None
    transport: str
    slot: int | None
    inputs: Any = dataclasses.field(repr=False)
    outputs: Any = dataclasses.field(repr=False)
    output_shapes: tuple[jax.ShapeDtypeStruct, ...] = dataclasses.field(repr=False)
    built_in_number: int | None = dataclasses.field(repr=False, compare=False)


def call_simulator(
    spec: Spec, transport: str, operation: Operation, inputs: Any, outputs: Any, number: int | None
) -> Any:
    """Run `operation` on one env's `inputs`, and return arrays shaped like `outputs`.

    `number` is the handle's, unless the env is an argument of the program.
    """
    arrays, input_tree = jax.tree.flatten(jax.lax.stop_gradient(inputs))
    shapes, output_tree = jax.tree.flatten(outputs)
    route = spec.torch_device, transport, spec.slot
    call = _Call(operation, spec.num_envs, *route, input_tree, output_tree, tuple(shapes), number)
    return jax.tree.unflatten(output_tree, _simulator_p.bind(*arrays, call=call, batch=()))


def _abstract_eval(*_: Any, call: _Call, batch: tuple[int, ...]) -> Any:
    avals = [jax.core.ShapedArray((*batch, *leaf.shape), leaf.dtype) for leaf in call.output_shapes]
    return avals, {transports.EFFECT}


def _batch(axis: Any, arrays: Sequence[Any], dims: Sequence[Any], *, call: _Call, batch: tuple) -> Any:
    # Inputs that this vmap does not map are broadcast: its members need envs of their own all the same.
    arrays = [batching.bdim_at_front(array, dim, axis.size) for array, dim in zip(arrays, dims, strict=True)]
    results = _simulator_p.bind(*arrays, call=call, batch=(axis.size, *batch))
    return results, [0] * len(results)


def _lower(ctx: Any, *operands: Any, call: _Call, batch: tuple[int, ...]) -> Any:
    # Only now is it known that no further vmap will come.
    _check_batch(call, batch)

    def as_rows(arrays: Sequence[Any]) -> Sequence[Any]:
        return [array.reshape((call.num_envs, *array.shape[len(batch) :])) for array in arrays]

    def callback(inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        if len(batch) != 1:
            inputs, outputs = as_rows(inputs), as_rows(outputs)
        handle.serve(call.operation, call.slot, call.inputs.unflatten(inputs), call.outputs.unflatten(outputs))

    if call.built_in_number is not None and not transports.is_eager_control_flow(ctx):
        vars(callback)["lease"] = lifetime.lease_of(call.built_in_number)  # the program may outlive the env
    return transports.lower(ctx, operands, callback, call.transport, call.torch_device, call.slot is not None)


def _check_batch(call: _Call, batch: tuple[int, ...]) -> None:
    if math.prod(batch) != call.num_envs:
        given = f"under vmaps of size {' x '.join(map(str, batch))}" if batch else "outside jax.vmap"
        raise ValueError(
            f"{call.operation} was called {given}, but this simulator has num_envs={call.num_envs} and "
            f"moves them all at once. The vmap sizes must multiply to {call.num_envs}: change the batch, "
            f"or make the env with num_envs={math.prod(batch)}."
        )


@functools.partial(jax.jit, static_argnames=("call", "batch"))
def _compiled(*arrays: Any, call: _Call, batch: tuple[int, ...]) -> Any:
    return _simulator_p.bind(*arrays, call=call, batch=batch)


def _run_eagerly(*arrays: Any, call: _Call, batch: tuple[int, ...]) -> Any:
    # The simulator is on neither device, so an action from one and a state from another are no conflict.
    homes = [array.devices() for array in arrays if isinstance(array, jax.Array) and array.committed]
    if all(len(home) == 1 for home in homes) and any(home != homes[0] for home in homes):
        arrays = jax.device_put(arrays, *homes[0])
    with jax.disable_jit(False):
        return _compiled(*arrays, call=dataclasses.replace(call, built_in_number=None), batch=batch)


_simulator_p = Primitive("fenv_simulator")
_simulator_p.multiple_results = True
_simulator_p.def_impl(_run_eagerly)
_simulator_p.def_effectful_abstract_eval(_abstract_eval)
batching.fancy_primitive_batchers[_simulator_p] = _batch
mlir.register_lowering(_simulator_p, _lower, cacheable=False)
