"""A JAX function of one example as an ONNX model of a batch.

`translation` walks the function's jaxpr. `operators` has the primitives that ONNX has too. `rewrites` and
`complex_numbers` write the others in terms of those. `graph` holds the result, and alone knows the file format.
"""

from .translation import to_onnx

__all__ = ["to_onnx"]
