"""A new op with a state runs in the engine by its schema alone.

The op adds a running sum of the residual stream to it. Functions of stock ops stand in for its
kernels. The same sum, written with `CumSum`, gives the expected tokens in a bare session.
"""

import dataclasses
import re
from pathlib import Path

import onnx.parser
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import modelfile, schemas
from ortgdn.graph.builder import END, Builder, typed
from ortgdn.schemas import onnx_shapes
from support.checkpoints import copy_of, random_ids
from support.decoders import BareDecoder
from support.engines import RightUpToAPoint

DOMAIN, FLOAT = schemas.CONTRIB_DOMAIN, ir.DataType.FLOAT
SCHEMA = f"""
name = "RunningSum"
domain = "{DOMAIN}"
doc = "output = input + sin(9 * the sum of the inputs so far)"
types = {{ T = ["float"], TI = ["int32"] }}
attributes.capacity = {{ type = "int", default = 0, doc = "" }}

[inputs]
input = {{ type = "T", doc = "" }}
past = {{ type = "T", doc = "" }}
cu_seqlens = {{ type = "TI", optional = true, doc = "" }}
state_slots = {{ type = "TI", optional = true, doc = "" }}
frozen = {{ type = "TI", optional = true, doc = "" }}

[outputs]
output = {{ type = "T", doc = "" }}
present = {{ type = "T", doc = "" }}
update = {{ type = "T", optional = true, doc = "" }}

[step]
tokens = ["input"]
takes = ["cu_seqlens", "state_slots"]
undo = {{ op = "CommitSum", capacity = "capacity", takes = ["frozen"] }}
states.past = {{ kept_by = "slots", output = "present", update = "update", type = "input", row = "input[-1]," }}
"""  # noqa: E501
_HEADER = f'<domain: "{DOMAIN}", opset_import: ["": 21]>'
_ONE_HOT = """
    zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()
    first = Constant<value_ints = [0]>()  second = Constant<value_ints = [1]>()
    sizes = Shape(past)  slot_count = Gather(sizes, zero)  all_slots = Range(zero, slot_count, one)
    wide_slots = Cast<to = 7>(state_slots)  slots = Unsqueeze(wide_slots, second)
    is_own = Equal(slots, all_slots)  own = Cast<to = 1>(is_own)  owners = Transpose(own)
"""
KERNELS = [
    f"""{_HEADER} RunningSum <capacity> (input, past, cu_seqlens, state_slots, frozen)
    => (output, present, update) {{ {_ONE_HOT}
    shape = Shape(input)  count = Gather(shape, zero)  tokens = Range(zero, count, one)
    wide = Cast<to = 7>(cu_seqlens)  bounds = Unsqueeze(wide, second)
    last = Constant<value_ints = [-1]>()  far = Constant<value_ints = [999]>()
    starts = Slice(bounds, first, last)  ends = Slice(bounds, second, far)
    after = GreaterOrEqual(tokens, starts)  before = Less(tokens, ends)  inside = And(after, before)
    members = Cast<to = 1>(inside)  requests = Transpose(members)
    together = MatMul(requests, members)  earlier = Trilu<upper = 0>(together)
    states = MatMul(own, past)  carried = MatMul(requests, states)
    new = MatMul(earlier, input)  sums = Add(carried, new)
    nine = Constant<value_float = 9.0>()  angle = Mul(sums, nine)  wave = Sin(angle)
    output = Add(input, wave)

    totals = MatMul(members, input)  moved = Add(states, totals)
    is_frozen = Cast<to = 9>(frozen)  stays = Unsqueeze(is_frozen, second)
    kept = Where(stays, states, moved)  present = ScatterND(past, slots, kept)
    room = Constant<value_int: int = @capacity>()  entries = Range(zero, room, one)
    places = Add(starts, entries)  valid = Mod(places, count)  update = Gather(input, valid) }}""",
    f"""{_HEADER} CommitSum (accepted, state_slots, past, update) => (present) {{ {_ONE_HOT}
    shape = Shape(update)  room = Gather(shape, one)  entries = Range(zero, room, one)
    wide = Cast<to = 7>(accepted)  counts = Unsqueeze(wide, second)
    stands = Less(entries, counts)  weights = Cast<to = 1>(stands)
    totals = Einsum<equation = "bk,bkh->bh">(weights, update)
    change = MatMul(owners, totals)  present = Add(past, change) }}""",
]


def with_running_sum(small, folder, as_op):
    model, build = modelfile.load(copy_of(small / "target", folder)), Builder("toy")
    x = ir.convenience.create_value_mapping(model.graph)["layers.1.output"]
    readers, past = list(x.uses()), typed(ir.Value(name="past.1.sum"), FLOAT, ["batch", 64])
    if as_op:
        output, present = build.node("RunningSum", x, past, outputs=2, domain=DOMAIN).outputs
        for text in KERNELS:
            function = ir.serde.deserialize_function(onnx.parser.parse_function(text))
            model.functions[function.identifier()] = function
    else:
        sums = build.op("Add", build.op("CumSum", x, build.constant(1)), build.unsqueeze(past, 1))
        output = build.op(
            "Add", x, build.op("Sin", build.op("Mul", sums, build.constant(9, FLOAT)))
        )
        present = build.reshape(build.slice(sums, -1, END, axis=1), [0, -1])
    for node, index in readers:
        node.replace_input_with(index, output)
    present.name = "present.1.sum"
    model.graph.inputs.append(past)
    model.graph.outputs.append(typed(present, FLOAT, ["batch", 64]))
    model.graph.extend(build.nodes)
    model.graph.sort()
    modelfile.save(model, folder)
    return folder


@pytest.fixture
def declare(tmp_path, monkeypatch):
    def add_schema(text):
        (file := tmp_path / "running_sum.toml").write_text(text)
        op = schemas.read(file)
        for each in (op, dataclasses.replace(op, name="CommitSum", step=None)):
            monkeypatch.setitem(schemas.ops(), each.name, each)
        monkeypatch.setitem(onnx_shapes.RULES, op.name, lambda x, _: {"output": x["input"]})
        schemas.op_of.cache_clear()

    yield add_schema
    schemas.op_of.cache_clear()


def test_drafts_are_undone_and_prefixes_cached(small, tmp_path, declare):
    opening = random_ids(1, 150)[0].tolist()
    prompts = [[*opening, token, token] for token in range(3)]
    decoder = BareDecoder(with_running_sum(small, tmp_path / "stock", as_op=False))
    expected = [decoder.greedy(prompt, 30) for prompt in prompts]
    assert expected[0] != BareDecoder(small / "target").greedy(prompts[0], 30)

    folder = with_running_sum(small, tmp_path / "toy", as_op=True)
    with pytest.raises(ortgdn.OrtgdnError, match=r"RunningSum node .* is not known"):
        ortgdn.Engine(folder)
    declare(SCHEMA)
    drafter = RightUpToAPoint(lambda r: expected[r.index], lambda r: r.remaining % 5)
    generator = ortgdn.Generator(folder, draft=drafter, prefill_chunk=64, overlap=True)
    generation = generator.generate(prompts, max_new_tokens=30, stop_tokens=())
    assert [result.tokens for result in generation.results] == expected
    assert [result.cached_tokens for result in generation.results] == [0, 150, 150]
    assert 2 < generation.mean_accepted_length < 6


def test_a_slot_that_cannot_be_undone_takes_no_drafts(small, tmp_path, declare):
    declare(re.sub(r"undo = .*", "", SCHEMA))
    with pytest.raises(ortgdn.OrtgdnError, match="RunningSum cannot undo rejected drafts"):
        ortgdn.Engine(with_running_sum(small, tmp_path / "toy", as_op=True), draft="ngram")


def test_no_file_of_the_engine_names_an_op():
    names = re.compile(rf"\b({'|'.join([*schemas.ops(), 'Gather', 'MatMul', 'op_type'])})")
    files = list(Path(ortgdn.__file__).parent.glob("engine/**/*.py"))
    assert len(files) > 20
    assert not {file.name: found for file in files if (found := names.findall(file.read_text()))}
