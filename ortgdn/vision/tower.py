"""A session of a vision tower, ours or another builder's."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortgdn import modelfile
from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.folder import TOWER_INPUTS, TOWER_OUTPUT
from ortgdn.graph.builder import dtype_of
from ortgdn.modelfile.in_use import WeightsInUse
from ortgdn.plain.values import to_array, to_value
from ortgdn.runtime import Device, create_session, failing_as, quiet_options, spare_memory
from ortgdn.vision.patches import Patches
from ortgdn.vision.settings import VisionSettings


class Tower:
    """On CUDA it has a stream of its own."""

    def __init__(
        self, file: Path, settings: VisionSettings, device: Device, threads: int | None = None
    ) -> None:
        model = modelfile.load(file)  # refuses damaged files and escaping paths
        inputs = {x.name: x for x in model.graph.inputs if not x.is_initializer()}
        if inputs.keys() != {*TOWER_INPUTS} or TOWER_OUTPUT not in (
            value.name for value in model.graph.outputs
        ):
            raise OrtgdnError(
                f"{file} must take {' and '.join(TOWER_INPUTS)}, and give {TOWER_OUTPUT}"
            )
        pixel_type, self._grid_type = (dtype_of(inputs[name]) for name in TOWER_INPUTS)
        options = quiet_options(threads)
        spare_memory(options, device)
        # The engine's steps run beside it.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._weights = WeightsInUse()
        with (
            self._weights.loading(model, mapped=device == "cpu"),
            failing_as(f"ONNX Runtime cannot load {file}"),
        ):
            self._session = create_session(file, device, library=device == "cpu", options=options)
            self._patches = Patches(settings, device, pixel_type)

    def __call__(self, pixels: Array, options: ort.RunOptions | None = None) -> Array:
        """Float `[tokens, hidden size]`, for a picture's uint8 `[frames, height, width, 3]`."""
        with self._weights.unchanged(), failing_as("ONNX Runtime cannot run the vision tower"):
            values, grid = self._patches(pixels)
            given = values, to_value(grid.astype(self._grid_type.numpy()))
            feeds = dict(zip(TOWER_INPUTS, given, strict=True))
            [rows] = self._session.run_with_ort_values([TOWER_OUTPUT], feeds, options)
        # A copy would add a quarter to a GPU's time.
        is_float = rows.element_type() == ir.DataType.FLOAT
        return np.asarray(rows.numpy() if is_float else to_array(rows), np.float32)
