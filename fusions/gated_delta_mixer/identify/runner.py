"""Running a cutout in ONNX Runtime, for a limited time."""

import math
import threading
import time
import weakref
from collections.abc import Sequence

import onnx
import onnx_ir as ir
import onnxruntime as ort

from ortgdn.errors import OrtgdnError
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify.cutout import walk
from ortgdn.reference.elementwise import Array
from ortgdn.runtime import create_session

Results = dict[ir.Value, Array]

_LONGEST_RUN_SECONDS = 120.0


class RunError(Exception):
    """ONNX Runtime could not load a cutout, or could not run it on some input."""


class _Watchdog:
    """Ends a run that passes its deadline. A thread for each run would cost as much as the run."""

    def __init__(self) -> None:
        self.options = ort.RunOptions()
        self.options.log_severity_level = 4
        self.deadline = math.inf
        self.dismissed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not self.dismissed.wait(_LONGEST_RUN_SECONDS / 100):
            if time.monotonic() > self.deadline:
                self.options.terminate = True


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
        self._watchdog = _Watchdog()
        weakref.finalize(self, self._watchdog.dismissed.set)

    def run(self, feeds: Results, wanted: Sequence[ir.Value]) -> Results:
        wanted, watchdog = list(dict.fromkeys(wanted)), self._watchdog
        named = {value.name: array for value, array in feeds.items()}
        watchdog.deadline = time.monotonic() + _LONGEST_RUN_SECONDS
        try:
            results = self._session.run([value.name for value in wanted], named, watchdog.options)
        except Exception as error:
            if watchdog.options.terminate:
                raise DeclinedError(f"it runs for over {_LONGEST_RUN_SECONDS:g} s") from error
            raise RunError(_summary(error)) from error
        finally:
            watchdog.deadline = math.inf
        return dict(zip(wanted, results, strict=True))


def _summary(error: Exception) -> str:
    return " ".join(str(error).rpartition(" : ")[2].split())[:200]
