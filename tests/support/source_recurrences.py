"""Ways to write the gated delta rule in float, for `source_graphs`.

Each takes q, k and v as `[B, S, H, D]`, g and beta as `[B, S, H]` and a `[B, H, Dk, Dv]` state, and
returns the output as `[B, S, H, Dv]` and the new state.
"""

import numpy as np
import onnx_ir as ir

from ortgdn.graph.builder import Builder, typed
from ortgdn.schemas import CONTRIB_DOMAIN

FLOAT = ir.DataType.FLOAT
CHUNK = 64


def subgraph(inputs, outputs, build):
    return ir.Graph(inputs, outputs, nodes=build.nodes, name=build.prefix)


def _inner(build):
    return Builder(f"{build.prefix}/inner_{len(build.nodes)}")


def _floats(value, rank):
    return typed(value, FLOAT, [None] * rank)


def _token(build, q, k, v, g, beta, state):
    def read(state, x):
        product = build.op("Mul", state, build.unsqueeze(x, -1))
        return build.op("ReduceSum", product, build.constant([-2]), keepdims=0)

    state = build.op("Mul", state, build.unsqueeze(build.op("Exp", g), -1, -2))
    u = build.op("Mul", build.op("Sub", v, read(state, k)), build.unsqueeze(beta, -1))
    state = build.op("Add", state, build.op("Mul", build.unsqueeze(k, -1), build.unsqueeze(u, -2)))
    return _floats(read(state, q), 3), _floats(state, 4)


def step(build, geometry, *inputs):
    """Traced on one token."""
    *tokens, state = inputs
    first = [build.op("Gather", x, build.constant(0), axis=1) for x in tokens]
    output, state = _token(build, *first, state)
    return build.unsqueeze(output, 1), state


def scan(build, geometry, *inputs):
    *tokens, past = inputs
    body = _inner(build)
    ranks = {"state": 4, "q": 3, "k": 3, "v": 3, "g": 2, "beta": 2}
    state, *token = (_floats(ir.val(f"{body.prefix}/{n}"), rank) for n, rank in ranks.items())
    output, present = _token(body, *token, state)
    present, output = build.node(
        "Scan",
        past,
        *tokens,
        outputs=2,
        body=subgraph([state, *token], [present, output], body),
        num_scan_inputs=5,
        scan_input_axes=[1] * 5,
        scan_output_axes=[1],
    ).outputs
    return output, present


def loop(build, geometry, *inputs):
    *tokens, past = inputs
    body = _inner(build)
    turn = ir.val(f"{body.prefix}/turn", ir.DataType.INT64, [])
    going = ir.val(f"{body.prefix}/going", ir.DataType.BOOL, [])
    state = _floats(ir.val(f"{body.prefix}/state"), 4)
    output, present = _token(body, *(body.op("Gather", x, turn, axis=1) for x in tokens), state)
    results = [typed(body.op("Identity", going), ir.DataType.BOOL, []), present, output]
    count = build.op("Squeeze", build.dim(tokens[0], 1))
    always = build.constant(True, ir.DataType.BOOL)
    graph = subgraph([turn, going, state], results, body)
    present, output = build.node("Loop", count, always, past, outputs=2, body=graph).outputs
    return build.op("Transpose", output, perm=[1, 0, 2, 3]), present


def step_or_loop(build, geometry, *inputs):
    branches = {}
    for name, write in (("then_branch", step), ("else_branch", loop)):
        branch = Builder(f"{_inner(build).prefix}/{name}")
        outputs = [_floats(value, 4) for value in write(branch, geometry, *inputs)]
        branches[name] = subgraph([], outputs, branch)
    is_decode = build.op("Equal", build.dim(inputs[0], 1), build.constant(1))
    return build.node("If", is_decode, outputs=2, **branches).outputs


def chunk(build, geometry, q, k, v, g, beta, state):
    """The matrix form, traced on one chunk: it fails on more tokens."""
    op = build.op

    def transposed(x):
        return build.op("Transpose", x, perm=[0, 1, 3, 2])

    length = build.dim(q, 1)
    padding = op("Mod", op("Neg", length), build.constant(CHUNK))
    pads = build.op("Concat", build.constant([0] * 6), padding, build.constant([0]), axis=0)
    q, k, v, g, beta = (
        op("Pad", build.op("Transpose", x, perm=[0, 2, 1, 3]), pads)
        for x in (q, k, v, build.unsqueeze(g, -1), build.unsqueeze(beta, -1))
    )
    g = op("CumSum", g, build.constant(2))
    causal = build.constant(np.tri(CHUNK), ir.DataType.BOOL)
    decay = op("Exp", build.where(causal, op("Sub", g, transposed(g)), FLOAT, -np.inf))
    beta_k = op("Mul", beta, k)
    overlap = op("Mul", op("MatMul", beta_k, transposed(k)), decay)
    power = op("Mul", overlap, build.constant(-np.tri(CHUNK, k=-1), FLOAT))
    u = op("Sub", op("Mul", beta, v), op("MatMul", op("Mul", beta_k, op("Exp", g)), state))
    inverse_times_u = u
    for row in range(1, CHUNK):  # forward substitution
        sums = op("MatMul", build.slice(power, row, row + 1, 2), inverse_times_u)
        place = build.constant(np.eye(CHUNK)[:, row : row + 1], FLOAT)
        inverse_times_u = op("Add", inverse_times_u, op("Mul", place, sums))
    u = inverse_times_u
    attention = op("Mul", op("MatMul", q, transposed(k)), decay)
    output = op("Add", op("MatMul", op("Mul", q, op("Exp", g)), state), op("MatMul", attention, u))
    total = build.slice(g, CHUNK - 1, CHUNK, 2)
    written = op("MatMul", transposed(op("Mul", k, op("Exp", op("Sub", total, g)))), u)
    output = op("Slice", output, build.constant([0]), length, build.constant([2]))
    present = op("Add", op("Mul", state, op("Exp", total)), written)
    return build.op("Transpose", output, perm=[0, 2, 1, 3]), present


def linear_attention(build, geometry, q, k, v, g, beta, state):
    heads = geometry.value_heads
    output, present = build.node(
        "LinearAttention",
        *(build.reshape(x, [0, 0, -1]) for x in (q, k, v)),
        state,
        g,
        beta,
        outputs=2,
        domain=CONTRIB_DOMAIN,
        q_num_heads=heads,
        kv_num_heads=heads,
        update_rule="gated_delta",
        scale=1.0,
    ).outputs
    return build.reshape(output, [0, 0, heads, -1]), present


RECURRENCES = {
    write.__name__: write for write in (step, scan, loop, step_or_loop, chunk, linear_attention)
}
