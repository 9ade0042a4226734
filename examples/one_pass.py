"""Run one of the passes among passes of your own.

python examples/one_pass.py model.onnx fused.onnx
"""

import argparse
import logging

import onnx_ir as ir
from onnx_ir.passes import common

from ortgdn import modelfile, passes

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("source", help="an ONNX model")
parser.add_argument("target", help="the file to write")
args = parser.parse_args()

# A Sequential passes on only the model. What each pass did, or why not, is in the log.
logging.basicConfig(format="%(message)s")
logging.getLogger("ortgdn.passes").setLevel(logging.INFO)

steps = ir.passes.Sequential(
    common.IdentityEliminationPass(),
    passes.GatedDeltaMixerPass(),
    common.RemoveUnusedNodesPass(),
    common.ClearMetadataAndDocStringPass(),
)
result = steps(modelfile.load(args.source))
modelfile.save(result.model, args.target)
