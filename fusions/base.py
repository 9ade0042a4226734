"""What all passes share: the way they tell what they changed, and why they left the rest."""

import abc
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from ortgdn.errors import OrtgdnError
from ortgdn.graph.builder import OLDEST_OPSET
from ortgdn.graph.collector import collector_paused
from ortgdn.graph.editing import sort

Status = Literal["fused", "would fuse", "already fused", "declined"]
_logger = logging.getLogger("ortgdn.passes")


class DeclinedError(Exception):
    """Why a part of a graph is left as it is."""


REFUSALS = (DeclinedError, LookupError, TypeError, ValueError)
"""What reading a graph may raise. The last three come from nodes that break their schemas."""


def require_plain(
    node: ir.Node, free: Collection[str], plain: Mapping[str, Collection[object]]
) -> None:
    """Each attribute that is not `free` must have one of its `plain` values, or else be 0."""
    for name, attribute in node.attributes.items():
        if name not in free and attribute.value not in plain.get(name, (0,)):
            raise DeclinedError(f"its {node.op_type} node has {name}={attribute.value}")


def invalid_graph(error: Exception) -> OrtgdnError:
    return OrtgdnError(f"the model's graph is not valid ({error}): export it again")


@dataclass(kw_only=True)
class Finding:
    """What a pass did with one place in the graph."""

    rewrite: str
    """What the pass makes, such as `GatedDeltaMixer`."""
    subject: str
    """The place: `layer 2`, or the name of a value."""
    status: Status = "fused"
    """`fused` stands for any change."""
    reason: str | None = None
    """Why it was declined."""

    def decline(self, error: Exception) -> Self:
        """For one of the `REFUSALS`."""
        is_reason = isinstance(error, DeclinedError)
        self.status = "declined"
        self.reason = str(error) if is_reason else f"it is malformed ({error!r})"
        return self

    def __str__(self) -> str:
        reason = f": {self.reason}" if self.reason else ""
        return f"{self.rewrite}, {self.subject}: {self.status}{reason}"


@dataclass
class FusionResult(ir.passes.PassResult):
    findings: list[Finding]

    @property
    def refusals(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == "declined"]


class FusionPass(ir.passes.InPlacePass):
    """Rewrites a model in place, and changes nothing the second time.

    Calling it returns the findings. They also go to the logger `ortgdn.passes` at level INFO,
    which is the way to see them from inside a `Sequential`.
    """

    @abc.abstractmethod
    def rewrite(self, model: ir.Model) -> Iterable[Finding]:
        """Change `model`, which is sorted. Its order and names are mended afterwards."""

    def prepare(self, model: ir.Model) -> bool:
        """Bring the model into the form that `rewrite` expects. True if that changed it."""
        sort(model.graph)
        return False

    def call(self, model: ir.Model) -> FusionResult:
        if (opset := model.opset_imports.get("", 0)) < OLDEST_OPSET:
            raise OrtgdnError(
                f"the model has opset {opset}: export it with {OLDEST_OPSET} or newer"
            )
        try:
            prepared = self.prepare(model)
        except (ValueError, ir.passes.PassError, ir.passes.PreconditionError) as error:
            raise invalid_graph(error) from error
        findings = list(self.rewrite(model))
        for finding in findings:
            _logger.info("%s", finding)
        if changed := any(finding.status == "fused" for finding in findings):
            sort(model.graph)
            NameFixPass()(model)
        return FusionResult(model, prepared or changed, findings)

    def __call__(self, model: ir.Model | ir.passes.PassResult, /) -> FusionResult:
        with collector_paused():
            result = super().__call__(model)
        assert isinstance(result, FusionResult)
        return result


class Pipeline(FusionPass):
    """Passes in order. Unlike `Sequential`, it keeps their findings and their errors."""

    def __init__(self, passes: Sequence[FusionPass]) -> None:
        self.passes = passes

    def rewrite(self, model: ir.Model) -> Iterable[Finding]:
        return self.call(model).findings

    def call(self, model: ir.Model) -> FusionResult:
        results = [step(model) for step in self.passes]
        findings = [finding for result in results for finding in result.findings]
        return FusionResult(model, any(result.modified for result in results), findings)
