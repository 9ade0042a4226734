"""The conv and the recurrence in a bare InferenceSession, on stock kernels and on the library's.

python examples/ops_in_a_session.py
"""

import time

import numpy as np
import onnx.parser
import onnxruntime as ort

import ortgdn

# Two key heads and six value heads of size 128: q, k and v make 1280 channels.
MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
layer (float[B, 1280, S] x, float[1280, 1, 4] taps, float[B, S, 6] a, float[B, S, 6] b,
       float[6] a_log, float[6] dt_bias, float[B, 1280, 3] conv, float[B, 6, 128, 128] state)
   => (float[B, S, 6, 128] y, float[B, 1280, 3] next_conv, float[B, 6, 128, 128] next_state)
{
    mixed, next_conv = com.microsoft.CausalConvWithState <activation = "silu"> (x, taps, "", conv)
    qkv = Transpose <perm = [0, 2, 1]> (mixed)
    y, next_state = com.microsoft.GatedDeltaNet
        <gate_activation = "softplus", beta_activation = "sigmoid", qk_l2_norm = 1>
        (qkv, "", "", "", a, b, state, a_log, dt_bias)
}
"""


def run(options: ort.SessionOptions, label: str) -> list[np.ndarray]:
    model = onnx.parser.parse_model(MODEL).SerializeToString()
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    random, sizes = np.random.default_rng(0), {"B": 1, "S": 512}
    feeds = {
        value.name: random.standard_normal([sizes.get(d, d) for d in value.shape], np.float32)
        for value in session.get_inputs()
    }
    session.run(None, feeds)
    start = time.perf_counter()
    outputs = session.run(None, feeds)
    print(f"{label}: {(time.perf_counter() - start) * 1e3:.1f} ms")
    return outputs


stock = run(ort.SessionOptions(), "stock")
ours = run(ortgdn.register(ort.SessionOptions(), device="cpu"), "ortgdn")
for actual, expected in zip(ours, stock, strict=True):
    np.testing.assert_allclose(actual, expected, atol=1e-4)
print("The output and both states agree.")
