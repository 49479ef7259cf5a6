"""ONNX's operators as functions of tensors, and the model that computes some tensors from others.

A value is a `Tensor` if it depends on the inputs, and otherwise a NumPy array. Only a tensor has the batch axis, which
comes first. Shapes and axes here leave it out, but ONNX's own attributes count it.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18
_serials = itertools.count()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One use of an operator. A node without one is an input of the model or of a loop's body."""

    operator: str = ""
    inputs: Sequence["Value | None"] = ()
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    num_outputs: int = 1
    body: "Body | None" = None
    serial: int = dataclasses.field(default_factory=_serials.__next__)  # a node is made after all that it reads


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An output of a node. `shape` is None for the few that have no batch axis, such as the size of the batch."""

    shape: Any
    dtype: np.dtype
    node: Node = dataclasses.field(default_factory=Node)
    index: int = 0


Value = Tensor | np.ndarray


@dataclasses.dataclass(frozen=True)
class Body:
    """A loop's step. `captured` is all that it may read from outside."""

    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    captured: Sequence[Tensor]


def op(operator: str, *inputs: Value | None, shape: Any, dtype: Any = None, **attributes: Any) -> Tensor:
    """The result has the first input's dtype, unless another is given."""
    assert inputs[0] is not None
    return Tensor(shape, np.dtype(dtype or inputs[0].dtype), Node(operator, inputs, attributes))


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def elementwise(operator: str, *inputs: Value, dtype: Any = None, **attributes: Any) -> Tensor:
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    # Broadcasting would take a scalar's batch axis for the last axis of the others.
    aligned = [reshape(x, (1,) * len(shape)) if isinstance(x, Tensor) and not x.shape else x for x in inputs]
    return op(operator, *aligned, shape=shape, dtype=dtype, **attributes)


def cast(x: Value, dtype: Any) -> Any:
    if x.dtype == dtype:
        return x
    if not isinstance(x, Tensor):
        return x.astype(dtype)
    if (source := _input_of("Cast", x)) and np.can_cast(source.dtype, x.dtype):  # that cast lost nothing
        return cast(source, dtype)
    return op("Cast", x, shape=x.shape, dtype=dtype, to=_element_type(dtype))


def reshape(x: Value, shape: Iterable[int]) -> Any:
    shape = tuple(shape)
    if not isinstance(x, Tensor):
        return x.reshape(shape)
    if x.shape == shape:
        return x
    if source := _input_of("Reshape", x):
        return reshape(source, shape)
    return op("Reshape", x, integers(-1, *shape), shape=shape)


def transpose(x: Value, order: Iterable[int]) -> Any:
    order = [int(axis) for axis in order]
    if not isinstance(x, Tensor):
        return x.transpose(order)
    if order == sorted(order):
        return x
    return op("Transpose", x, shape=tuple(x.shape[axis] for axis in order), perm=[0, *(axis + 1 for axis in order)])


def batched(*values: Value) -> list[Tensor]:
    """Each constant repeated for the batch. At least one of `values` is a tensor."""
    tensor = next(x for x in values if isinstance(x, Tensor))
    batch_size = op("Shape", tensor, shape=None, dtype=np.int64, end=1)

    def repeated(constant: np.ndarray) -> Tensor:
        shape = op("Concat", batch_size, integers(*constant.shape), shape=None, axis=0)
        return op("Expand", constant, shape, shape=constant.shape)

    return [x if isinstance(x, Tensor) else repeated(x) for x in values]


def model(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> onnx.ModelProto:
    writer = _Writer()
    graph = writer.graph(inputs, outputs, written=set())
    graph.initializer.extend(writer.constants.values())
    opsets = [helper.make_opsetid("", OPSET)]
    # A runtime refuses a newer IR version than it knows, whatever the model holds.
    ir_version = helper.find_min_ir_version_for(opsets)
    return helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="fenv")


class _Writer:
    """Gives every value a name, and stores equal constants once."""

    def __init__(self) -> None:
        self.constants: dict[tuple[Any, ...], onnx.TensorProto] = {}
        self._names: dict[tuple[Node, int], str] = {}

    def graph(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], written: set[Node]) -> onnx.GraphProto:
        self._names |= {(tensor.node, 0): name for name, tensor in inputs.items()}
        needed = _ancestors(outputs.values(), written)
        written = written | needed
        nodes = [self._node(node, written) for node in sorted(needed, key=lambda node: node.serial) if node.operator]
        nodes += [helper.make_node("Identity", [self._name(tensor)], [name]) for name, tensor in outputs.items()]
        return helper.make_graph(nodes, "policy", _declared(inputs), _declared(outputs))

    def _node(self, node: Node, written: set[Node]) -> onnx.NodeProto:
        attributes = dict(node.attributes)
        if body := node.body:
            inputs = {self._output(tensor.node, 0): tensor for tensor in body.inputs}
            outputs = {f"{self._output(node, index)}:next": tensor for index, tensor in enumerate(body.outputs)}
            attributes["body"] = self.graph(inputs, outputs, written)
        names = [self._output(node, index) for index in range(node.num_outputs)]
        return helper.make_node(node.operator, [*map(self._name, node.inputs)], names, names[0], **attributes)

    def _output(self, node: Node, index: int) -> str:
        return self._names.setdefault((node, index), f"{node.operator}:{len(self._names)}")

    def _name(self, value: Value | None) -> str:
        if value is None:
            return ""
        if isinstance(value, Tensor):
            return self._output(value.node, value.index)
        key = value.dtype, value.shape, value.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(value, f"Constant:{len(self.constants)}")
        return self.constants[key].name


def _ancestors(tensors: Iterable[Tensor], known: set[Node]) -> set[Node]:
    found, waiting = set[Node](), [tensor.node for tensor in tensors]
    while waiting:
        node = waiting.pop()
        if node not in found and node not in known:
            found.add(node)
            read = [*node.inputs, *(node.body.captured if node.body else ())]
            waiting += [x.node for x in read if isinstance(x, Tensor)]
    return found


def _input_of(operator: str, x: Tensor) -> Any:
    """What `x` was made from, if `operator` made it."""
    return x.node.inputs[0] if x.node.operator == operator else None


def _declared(tensors: Mapping[str, Tensor]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(name, _element_type(x.dtype), () if x.shape is None else ("batch", *x.shape))
        for name, x in tensors.items()
    ]


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
