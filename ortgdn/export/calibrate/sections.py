"""A graph cut into sessions, whose weights are in memory only while they run."""

import mmap
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from ortgdn.arrays import Array
from ortgdn.graph.flow import nested
from ortgdn.plain.values import Feed, to_array, to_value
from ortgdn.runtime import create_session, failing_as, quiet_options

_ALIGNMENT = 64


class WeightFile:
    """The large weights of some sections. Mapped pages count as memory, so no mapping lasts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._places: dict[str, tuple[int, ir.LazyTensor]] = {}
        self._size = 0

    def add(self, name: str, tensor: ir.LazyTensor) -> None:
        if name not in self._places:
            offset = self._size + -self._size % _ALIGNMENT
            self._places[name], self._size = (offset, tensor), offset + tensor.nbytes

    def write(self, progress: Callable[[int, int], None] | None = None) -> None:
        with self.path.open("wb") as stream:
            for offset, tensor in self._places.values():
                stream.seek(offset)
                tensor.tofile(stream)
                if progress:
                    progress(stream.tell(), self._size)

    def mapped(self, names: Sequence[str]) -> Feed:
        if not names:
            return {}
        with self.path.open("rb") as stream:
            pages = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
        places = {name: self._places[name] for name in names}
        return {
            name: np.ndarray(tensor.shape.numpy(), tensor.dtype.numpy(), pages, offset)
            for name, (offset, tensor) in places.items()
        }


class Section:
    """Some nodes of a model. `inputs` names the values that they need, apart from weights."""

    def __init__(
        self, model: ir.Model, nodes: Sequence[ir.Node], outputs: Sequence[str], file: WeightFile
    ) -> None:
        self._model, self._nodes, self.outputs, self._file = model, nodes, outputs, file
        self.inputs: list[str] = []
        self._mapped: list[str] = []
        self._small: list[ir.TensorProtocol] = []
        self._session: ort.InferenceSession | None = None
        own = set(nodes)
        for value in dict.fromkeys(_operands(nodes)):
            name, tensor = value.name or "", value.const_value
            if value.producer() in own:
                continue
            if tensor is None:
                self.inputs.append(name)
            elif isinstance(tensor, ir.LazyTensor):
                file.add(name, tensor)
                self._mapped.append(name)
            else:
                tensor.name = name
                self._small.append(tensor)

    def run(self, values: Mapping[str, Array], buffers: Mapping[str, Array] | None = None) -> Feed:
        """Gives the outputs, but for those that are written to the `buffers` of their names."""
        if not self.outputs:
            return {}
        arrays = {name: values[name] for name in self.inputs} | self._file.mapped(self._mapped)
        given = {name: to_value(array) for name, array in arrays.items()}
        into = {
            name: to_value(buffers[name]) for name in self.outputs if buffers and name in buffers
        }
        fresh = [name for name in self.outputs if name not in into]
        with failing_as("the model does not run for its calibration"):
            self._session = self._session or self._open(arrays)
            binding = self._session.io_binding()
            for name, value in given.items():
                binding.bind_ortvalue_input(name, value)
            for name in fresh:
                binding.bind_output(name)
            for name, value in into.items():
                binding.bind_ortvalue_output(name, value)
            self._session.run_with_iobinding(binding)
        return dict(zip(fresh, map(to_array, binding.get_outputs()), strict=False))

    def close(self) -> None:
        self._session = None

    def _open(self, arrays: Feed) -> ort.InferenceSession:
        """Few of the graph's values have a type, so the inputs get those of the first run."""
        made = [value for node in self._nodes for value in node.outputs]
        types = {v.name: ir.serde.serialize_value(v) for v in made if v.type}
        graph = onnx.GraphProto(
            name="section",
            node=map(ir.serde.serialize_node, self._nodes),
            initializer=map(ir.serde.serialize_tensor, self._small),
            input=[
                onnx.helper.make_tensor_value_info(name, ir.DataType.from_numpy(array.dtype), None)
                for name, array in arrays.items()
            ],
            output=[types.pop(name, onnx.ValueInfoProto(name=name)) for name in self.outputs],
            value_info=types.values(),
        )
        opsets = [onnx.helper.make_opsetid(*each) for each in self._model.opset_imports.items()]
        model = onnx.ModelProto(graph=graph, opset_import=opsets, ir_version=self._model.ir_version)
        options = quiet_options()
        # Many sessions take turns: none may keep memory, or its threads busy, after its own.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return create_session(model.SerializeToString(), options=options)


def cut(
    model: ir.Model,
    goals: Sequence[Sequence[ir.Value]],
    file: WeightFile,
    skipped: Container[ir.Node] = (),
) -> list[Section]:
    """For each list of `goals`, a section with the nodes that they need and no earlier one has.

    The caller supplies the results of the `skipped` nodes, and writes the `file` afterwards.
    """
    places = {node: place for place, node in enumerate(model.graph)}
    constants: set[ir.Node] = set()  # each section that needs one of these has its own
    for each in model.graph:
        if all(v.is_initializer() or v.producer() in constants for v in _operands([each])):
            constants.add(each)
    done: set[ir.Node] = set()
    groups: list[list[ir.Node]] = []
    for values in goals:
        nodes: set[ir.Node] = set()
        pending = list(values)
        while pending:
            node = pending.pop().producer()
            if node is not None and not (node in skipped or node in done or node in nodes):
                nodes.add(node)
                pending += _operands([node])
        done |= nodes - constants
        groups.append(sorted(nodes, key=places.__getitem__))

    wanted = {value for values in goals for value in values}
    sections: list[Section] = []
    for group in reversed(groups):
        made = (value for node in group if node not in constants for value in node.outputs)
        sections.append(Section(model, group, [v.name or "" for v in made if v in wanted], file))
        wanted.update(_operands(group))
    return sections[::-1]


def _operands(nodes: Iterable[ir.Node]) -> list[ir.Value]:
    """The values of the main graph that the nodes read, also from within their subgraphs."""
    return [
        value
        for outer in nodes
        for node in nested([outer])
        for value in node.inputs
        if value is not None and value.graph is outer.graph
    ]
