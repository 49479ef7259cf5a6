"""ONNX's operators as functions of tensors, and the model that computes some tensors from others.

A value is a `Tensor` if it depends on the inputs, and otherwise a NumPy array. Only a tensor has the batch axis, which
comes first. Shapes and axes here leave it out, but ONNX's own attributes count it.
"""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18
_serials = itertools.count()


def _new_name() -> str:
    return f"tensor:{next(_serials)}"


@dataclasses.dataclass(eq=False, repr=False)
class Tensor:
    """`shape` is None for a scalar that the whole batch shares. An input of the model or of a loop has no `node`."""

    shape: Any
    dtype: np.dtype
    name: str = dataclasses.field(default_factory=_new_name)
    node: Any = None


Value = Tensor | np.ndarray


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One use of an operator. It is made after all that it reads, so `serial` is an order to run nodes in."""

    proto: onnx.NodeProto
    reads: Sequence[Value]
    serial: int = dataclasses.field(default_factory=_serials.__next__)


def op(operator: str, *inputs: Value, **attributes: Any) -> Any:
    """The operator's result, or a list if it has several. ONNX itself infers their shapes and dtypes."""
    schema = onnx.defs.get_schema(operator, OPSET)
    names = [_new_name() for _ in schema.outputs]
    node = Node(helper.make_node(operator, [*map(_name, inputs)], names, names[0], **attributes), inputs)
    types = {_name(x): _type(x) for x in inputs}
    sizes = {_name(x): numpy_helper.from_array(x) for x in inputs if isinstance(x, np.ndarray) and x.dtype == np.int64}
    inferred = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, sizes)
    results = [_tensor_of(inferred[name].tensor_type, name, node) for name in names]
    return results if len(results) > 1 else results[0]


def _tensor_of(kind: Any, name: str, node: Node) -> Tensor:
    sizes = tuple(axis.dim_value for axis in kind.shape.dim)
    return Tensor(sizes[1:] if sizes else None, helper.tensor_dtype_to_np_dtype(kind.elem_type), name, node)


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def elementwise(operator: str, *inputs: Value, **attributes: Any) -> Tensor:
    rank = max(len(x.shape) for x in inputs)
    # Broadcasting would take a scalar's batch axis for the last axis of the others.
    aligned = [reshape(x, [1] * rank) if isinstance(x, Tensor) and not x.shape else x for x in inputs]
    return op(operator, *aligned, **attributes)


def cast(x: Value, dtype: Any) -> Any:
    if x.dtype == dtype:
        return x
    if not isinstance(x, Tensor):
        return x.astype(dtype)
    if (source := _input_of("Cast", x)) and np.can_cast(source.dtype, x.dtype):  # that cast lost nothing
        return cast(source, dtype)
    return op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def reshape(x: Value, shape: Sequence[int]) -> Any:
    if not isinstance(x, Tensor):
        return x.reshape(shape)
    if x.shape == tuple(shape):
        return x
    if source := _input_of("Reshape", x):
        return reshape(source, shape)
    return op("Reshape", x, integers(-1, *shape))


def transpose(x: Value, order: Any) -> Any:
    if not isinstance(x, Tensor):
        return x.transpose(order)
    return x if list(order) == sorted(order) else op("Transpose", x, perm=integers(-1, *order) + 1)


def batched(*values: Value) -> list[Tensor]:
    """Each constant repeated for the batch. At least one of `values` is a tensor."""
    batch_size = op("Shape", next(x for x in values if isinstance(x, Tensor)), end=1)

    def repeated(constant: np.ndarray) -> Tensor:
        shape = op("Concat", batch_size, integers(*constant.shape), axis=0)
        return dataclasses.replace(op("Expand", constant, shape), shape=constant.shape)  # which ONNX cannot infer

    return [x if isinstance(x, Tensor) else repeated(x) for x in values]


def _input_of(operator: str, x: Tensor) -> Any:
    """What `x` was made from, if `operator` made it."""
    return x.node.reads[0] if x.node and x.node.proto.op_type == operator else None


def loop(first: Sequence[Tensor], step: Callable[[list[Tensor]], list[Tensor]]) -> list[Tensor]:
    """Apply `step` to a list of tensors for as long as the first, a flag, is true. Returns the others."""
    since = next(_serials)
    count = Tensor(None, np.dtype(np.int64))
    before = [Tensor(x.shape, x.dtype) for x in first]
    body, captured = _graph([count, *before], {_new_name(): x for x in step(before)}, since)
    names = [_new_name() for _ in first[1:]]
    node = Node(helper.make_node("Loop", ["", *map(_name, first)], names, names[0], body=body), [*first, *captured])
    return [Tensor(x.shape, x.dtype, name, node) for x, name in zip(first[1:], names, strict=True)]


def model(inputs: Iterable[Tensor], outputs: Mapping[str, Tensor]) -> onnx.ModelProto:
    graph, captured = _graph(inputs, outputs, since=0)
    constants = {_name(x): x for x in captured if not isinstance(x, Tensor)}
    graph.initializer.extend(map(numpy_helper.from_array, constants.values(), constants))
    opsets = [helper.make_opsetid("", OPSET)]
    # A runtime refuses a newer IR version than it knows, whatever the model holds.
    ir_version = helper.find_min_ir_version_for(opsets)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="fenv")


def _graph(inputs: Iterable[Tensor], outputs: Mapping[str, Tensor], since: int) -> tuple[Any, list[Value]]:
    """The nodes from the serial `since` on that `outputs` need, and the other values that those read."""
    nodes: set[Node] = set()
    captured = []
    waiting: list[Value] = list(outputs.values())
    while waiting:
        x = waiting.pop()
        if not (isinstance(x, Tensor) and x.node and x.node.serial >= since):
            captured.append(x)
        elif x.node not in nodes:
            nodes.add(x.node)
            waiting += x.node.reads
    protos = [node.proto for node in sorted(nodes, key=lambda node: node.serial)]
    protos += [helper.make_node("Identity", [x.name], [name]) for name, x in outputs.items()]
    takes = [helper.make_value_info(x.name, _type(x)) for x in inputs]
    gives = [helper.make_value_info(name, _type(x)) for name, x in outputs.items()]
    return helper.make_graph(protos, "policy", takes, gives), captured


def _name(x: Value) -> str:
    """Equal constants have one name, and so are stored once."""
    return x.name if isinstance(x, Tensor) else f"{x.dtype}{x.shape}:{hashlib.sha256(x.tobytes()).hexdigest()[:16]}"


def _type(x: Value) -> onnx.TypeProto:
    shape = ("batch", *x.shape) if isinstance(x, Tensor) and x.shape is not None else x.shape or ()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(x.dtype), shape)
