"""The references as ops of `onnx.reference.ReferenceEvaluator`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto, helper
from onnx.reference.op_run import OpRun

from ortgdn import schemas
from ortgdn.arrays import Array
from ortgdn.reference.attention import gated_attention, group_query_attention
from ortgdn.reference.commit import state_commit
from ortgdn.reference.conv import causal_conv_with_state, varlen_causal_conv_with_state
from ortgdn.reference.delta import gated_delta_net
from ortgdn.reference.fallbacks import let_fallbacks_load
from ortgdn.reference.indexer import block_indexer
from ortgdn.reference.logged import logged_delta_mixer
from ortgdn.reference.mixer import gated_delta_mixer
from ortgdn.reference.moe import experts
from ortgdn.reference.ngram import history_commit, ngram_embedding, ngram_mixer
from ortgdn.reference.norm import gated_rms_norm
from ortgdn.reference.product import projection
from ortgdn.reference.sampling import sample
from ortgdn.reference.sparse import dynamic_sparse_attention, sparse_attention_indexer
from ortgdn.reference.streams import stream_mix

FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "BlockIndexer": block_indexer,
    "CausalConvWithState": causal_conv_with_state,
    "DynamicSparseAttention": dynamic_sparse_attention,
    "Experts": experts,
    "GatedAttention": gated_attention,
    "GatedDeltaMixer": gated_delta_mixer,
    "GatedDeltaNet": gated_delta_net,
    "GatedRMSNorm": gated_rms_norm,
    "GroupQueryAttention": group_query_attention,
    "HistoryCommit": history_commit,
    "LoggedDeltaMixer": logged_delta_mixer,
    "NGramEmbedding": ngram_embedding,
    "NGramMixer": ngram_mixer,
    "Projection": projection,
    "Sample": sample,
    "SparseAttentionIndexer": sparse_attention_indexer,
    "StateCommit": state_commit,
    "StreamMix": stream_mix,
    "VarlenCausalConvWithState": varlen_causal_conv_with_state,
}
"""Each op's reference, by the op's name."""


class _ReferenceOp(OpRun):
    op: ClassVar[schemas.Op]

    def _run(self, *inputs: Array | None, **attributes: Any) -> tuple[Array, ...]:
        results = FUNCTIONS[self.op.name](*inputs, **attributes)
        if not isinstance(results, tuple):
            results = (results,)
        types = output_types(self.op, inputs)
        return tuple(results[i].astype(types[i]) for i in range(len(self.output)))


def output_types(op: schemas.Op, inputs: Sequence[Array | None]) -> list[np.dtype[Any]]:
    """The element type of each output that `op` gives for these inputs."""
    if op.commits:
        states = set(map(op.committed_input, range(len(inputs))))
        return [x.dtype for i, x in enumerate(inputs) if x is not None and i in states]
    bound = {
        port.type: x.dtype for port, x in zip(op.inputs, inputs, strict=False) if x is not None
    }
    return [bound.get(port.type, _first_type(op, port)) for port in op.outputs]


def _first_type(op: schemas.Op, port: schemas.Port) -> np.dtype[Any]:
    element = TensorProto.DataType.Value(op.types[port.type][0].upper())
    return helper.tensor_dtype_to_np_dtype(element)


@functools.cache
def _op_classes(op_name: str) -> list[type[OpRun]]:
    op = schemas.ops()[op_name]
    return [type(name, (_ReferenceOp,), {"op": op, "op_domain": op.domain}) for name in op.names]


def onnx_ops() -> list[type[OpRun]]:
    """The classes to pass as `ReferenceEvaluator(model, new_ops=...)`."""
    let_fallbacks_load()
    return [each for name in FUNCTIONS for each in _op_classes(name)]
