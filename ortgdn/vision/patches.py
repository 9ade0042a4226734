"""From a picture's bytes to the tower's input."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortgdn.arrays import Array
from ortgdn.graph.builder import Builder, typed
from ortgdn.runtime import Device, create_session, quiet_options
from ortgdn.vision.settings import COLOURS, VisionSettings

_BYTES, _VALUES = "bytes", "values"


class Patches:
    """It works on the tower's device, since the bytes are an eighth of the floats' size."""

    def __init__(
        self, settings: VisionSettings, device: Device, dtype: ir.DataType = ir.DataType.FLOAT
    ) -> None:
        self._settings, self._device = settings, device
        options = quiet_options(1)
        options.enable_mem_pattern = False
        model = ir.to_proto(_model(settings, dtype)).SerializeToString()
        self._session = create_session(model, device, library=False, options=options)

    def __call__(self, pixels: Array) -> tuple[ort.OrtValue, Array]:
        """`pixel_values` `[patches, 3 * frames * patch_size^2]` and `image_grid_thw` `[1, 3]`, for
        uint8 `[frames, height, width, 3]`.

        The patches of a token follow one another, and a patch is colour by frame by row by column.
        """
        patch, merge = self._settings.patch_size, self._settings.merge_size
        frames, down, across = len(pixels), pixels.shape[1] // patch, pixels.shape[2] // patch
        cut = frames, down // merge, merge, patch, across // merge, merge, patch, COLOURS
        binding = self._session.io_binding()
        binding.bind_cpu_input(_BYTES, np.ascontiguousarray(pixels).reshape(cut))
        binding.bind_output(_VALUES, self._device)
        self._session.run_with_iobinding(binding)
        return binding.get_outputs()[0], np.array([[1, down, across]], np.int64)


def _model(settings: VisionSettings, dtype: ir.DataType) -> ir.Model:
    build, wide = Builder("patches"), ir.DataType.FLOAT
    given = typed(ir.Value(name=_BYTES), ir.DataType.UINT8, [None] * 8)
    ordered = build.op("Transpose", given, perm=[1, 4, 2, 5, 7, 0, 3, 6])
    x = build.op("Cast", build.op("Flatten", ordered, axis=4), to=int(wide))
    x = build.reshape(x, [0, COLOURS, -1, settings.patch_size**2])
    mean, std = (
        build.constant(np.reshape(each, (COLOURS, 1, 1)) / settings.rescale_factor, wide)
        for each in (settings.image_mean, settings.image_std)
    )
    x = build.op("Div", build.op("Sub", x, mean), std)
    x = build.op("Expand", x, build.constant([settings.temporal_patch_size, 1]))
    values = typed(build.cast(build.op("Flatten", x), wide, dtype), dtype, [None, None])
    values.name = _VALUES
    graph = ir.Graph([given], [values], nodes=build.nodes, opset_imports={"": 21}, name="patches")
    return ir.Model(graph, ir_version=10)
