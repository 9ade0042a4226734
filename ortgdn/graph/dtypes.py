"""Short names for element types."""

import onnx_ir as ir

FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
FLOAT_TYPES = (FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
"""Those that the kernels compute in."""
