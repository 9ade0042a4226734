"""Running a cutout in ONNX Runtime, for a limited time."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify.cutout import walk
from ortgdn.runtime import create_session

Results = dict[ir.Value, Array]

_LONGEST_RUN_SECONDS = 120.0
_RUNS_AT_ONCE = 2


class RunError(Exception):
    """ONNX Runtime could not load a cutout, or could not run it on some input."""


class Runner:
    """Runs a cutout unoptimised, on the stock kernels wherever they accept its attributes."""

    def __init__(self, model: onnx.ModelProto) -> None:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = 1
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.log_severity_level = 4
        extended = any(
            attribute.name == "state_channels_last" or attribute.name.startswith("input_channel")
            for item in walk(model.graph.node)
            if isinstance(item, onnx.NodeProto) and item.domain
            for attribute in item.attribute
        )
        try:
            self._session = create_session(
                model.SerializeToString(), library=extended, options=options
            )
        except OrtgdnError:
            raise
        except Exception as error:  # the runtime's exceptions have no common base
            raise RunError(_summary(error)) from error
        self._threads = ThreadPoolExecutor(_RUNS_AT_ONCE)

    def run(self, feeds: Sequence[Results], wanted: Sequence[ir.Value]) -> list[Results | RunError]:
        """For each feed, the `wanted` values or the reason that there are none."""
        wanted = list(dict.fromkeys(wanted))
        names, options = [value.name for value in wanted], ort.RunOptions()
        options.log_severity_level = 4

        def run_one(feed: Results) -> Results | RunError:
            named = {value.name: array for value, array in feed.items()}
            try:
                return dict(zip(wanted, self._session.run(names, named, options), strict=True))
            except Exception as error:
                return RunError(_summary(error))

        runs = [self._threads.submit(run_one, feed) for feed in feeds]
        try:
            return [run.result(_LONGEST_RUN_SECONDS) for run in runs]
        except TimeoutError as error:
            raise DeclinedError(f"it runs for over {_LONGEST_RUN_SECONDS:g} s") from error
        finally:
            options.terminate = True  # after a timeout or Ctrl-C, some are still running


def _summary(error: Exception) -> str:
    return " ".join(str(error).rpartition(" : ")[2].split())[:200]
