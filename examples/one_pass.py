"""Run one of the passes among passes of your own.

python examples/one_pass.py model.onnx fused.onnx
"""

import logging
import sys

import onnx_ir as ir
from onnx_ir.passes import common

from ortgdn import modelfile, passes

# A Sequential passes on only the model. What each pass did, or why not, is in the log.
logging.basicConfig(format="%(message)s")
logging.getLogger("ortgdn.passes").setLevel(logging.INFO)

steps = ir.passes.Sequential(
    common.IdentityEliminationPass(),
    passes.GatedDeltaMixerPass(),
    common.RemoveUnusedNodesPass(),
    common.ClearMetadataAndDocStringPass(),
)
result = steps(modelfile.load(sys.argv[1]))
modelfile.save(result.model, sys.argv[2])
