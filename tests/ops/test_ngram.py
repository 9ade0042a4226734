"""`NGramEmbedding`, `NGramMixer` and `HistoryCommit` against their references."""

import numpy as np
import pytest

from support.op_case import BF16, DTYPES, F16, F32, assert_close, assert_same_bits
from support.op_inputs import MIXED, ints
from support.op_ngrams import EOS, embedding_case, history_commit_case, ngram_mixer_case
from support.op_runner import CUDA, REFUSAL, capturing

FORMS = [*DTYPES, (1, None), (1, BF16), (2, F16), (2, F32)]
POOLED = {"slots": [3, 9, -1, 0, 10, 99, 5, 1, 2], "state_update_capacity": 8}


def batches(make):
    frozen = make(MIXED, **POOLED).with_inputs(frozen=ints([0, 1, 0, 1, 0, 0, 0, 1, 0]))
    padded = make((4, 11), state_update_capacity=3).with_inputs(lengths=ints([11, 0, 1, 4]))
    return [make((1, 1)), make((2, 0)), make((2, 300)), make(MIXED), padded, frozen]


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_embeddings(each_path, form, in_place):
    cases = batches(lambda rows, **options: embedding_case(rows, form, **options))
    cases += [embedding_case([1, 2, 7], form, order=order, size=10) for order in (2, 4)]
    each_path.check_all(cases, in_place=in_place)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_mixers(each_path, dtype, in_place):
    cases = batches(lambda rows, **options: ngram_mixer_case(dtype, rows, **options))
    cases += [
        ngram_mixer_case(dtype, [1, 8, 11], hidden=2560),
        ngram_mixer_case(dtype, [1, 5, 40], 3, 531, 6, dilation=4),
        ngram_mixer_case(dtype, (1, 3), 1, 7, 2, dilation=1),
        ngram_mixer_case(dtype, (1, 3)).with_values(key=0),  # a score without a sign
    ]
    each_path.check_all(cases, in_place=in_place)


@pytest.mark.parametrize("in_place", [False, True])
def test_commits(each_path, in_place):
    cases = [
        history_commit_case(dtype, range(9), shape, slots=slots)
        for dtype, shape in ((BF16, (9, 130)), (F32, (2, 1)), (F16, (20, 3)))
        for slots in (None, POOLED["slots"])
    ]
    each_path.check_all(cases, in_place=in_place)


def test_eos_ends_an_n_gram_and_zeros_start_one(runner):
    def last(*ids):
        case = embedding_case((1, 1)).with_inputs(input_ids=np.array([ids])).with_values(past_ids=0)
        return runner.check(case)["output"][0, -1].tobytes()

    assert last(7) == last(EOS, 7) == last(5, EOS, 7) == last(EOS, EOS, 7) != last(0, 0, 7)
    assert last(8, 7) == last(5, EOS, 8, 7) != last(3, 8, 7)
    assert last(5, 6, EOS) != last(4, 6, EOS)


def test_a_table_of_the_published_size(runner, tmp_path):
    """Hashes need 63 bits, and rows lie up to 102 GB into the file, which is all holes."""
    sizes = np.arange(20_000_003, 20_000_035, 2)
    table = np.memmap(tmp_path / "table", F16, "w+", shape=(sizes.sum(), 160))
    (tmp_path / "table").unlink()
    case = embedding_case((1, 4), F16).with_values(past_ids=0)
    case = case.with_inputs(vocab_sizes=sizes, head_offsets=sizes.cumsum() - sizes)
    ids = [EOS, EOS, 248319, 248318, 17, 248000]
    multipliers, expected = case.inputs["multipliers"].tolist(), []
    for t in range(2, 6):
        a, b, c = (ids[t - back] * multipliers[back] for back in range(3))
        rows = np.repeat([a ^ b, a ^ b ^ c], 8) % sizes + sizes.cumsum() - sizes
        table[rows] = np.random.default_rng(t).standard_normal((16, 160))
        expected.append(table[rows].ravel())
    inputs = case.inputs | {"table": np.asarray(table), "input_ids": np.array([ids[2:]])}
    (output,) = runner.session(case).run(["output"], inputs)
    np.testing.assert_array_equal(output[0], expected)


def test_262144_tokens(runner):
    """On a GPU they have the published width, and so more elements than an int32 counts."""
    tokens, hidden = 2**18, 2560 if runner.device == "cuda" else 4
    end = ngram_mixer_case(F16, (1, 30), hidden=hidden).with_values(past_conv=0)
    inputs = dict(end.inputs)
    for name in ("input", "key", "value"):
        inputs[name] = np.zeros((1, tokens, end.inputs[name].shape[2]), F16)
        inputs[name][:, -30:] = end.inputs[name]
    session = runner.new_session(end.model().SerializeToString())
    output, present = session.run(["output", "present_conv"], inputs)
    assert_close(output[:, -30:], end.expected["output"], 2e-3, "output")
    assert_close(present, end.expected["present_conv"], 2e-3, "state")

    end = embedding_case((1, 30)).with_values(past_ids=0)
    end = end.with_inputs(table=end.inputs["table"][:, :2].astype(F32))
    ids = np.hstack([np.full((1, tokens - 30), EOS), end.inputs["input_ids"]])
    (output,) = runner.session(end).run(["output"], end.inputs | {"input_ids": ids})
    np.testing.assert_array_equal(output[:, -30:], end.expected["output"])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [(2, 1), (2, 3000)])
def test_a_replayed_graph_looks_up_the_ids_that_are_on_the_device(rows):
    case = embedding_case(rows)
    execution = capturing(case)
    for step in range(5):
        ids = case.inputs["input_ids"] + step
        execution.inputs["input_ids"].write(ids)
        assert_same_bits(execution.run(), CUDA.run(case.with_inputs(input_ids=ids)))


LOOKUP, MIXER = embedding_case((2, 3), (2, F16)), ngram_mixer_case(F32, (2, 3))


@pytest.mark.parametrize(
    ("case", "bad", "message"),
    [
        (LOOKUP, {"codebook": None}, "codebook must be given exactly when table is uint8"),
        (LOOKUP, {"codebook": np.zeros((16, 2), F32)}, r"codebook must be \[256, P\]"),
        (LOOKUP, {"scales": np.zeros((3, 5), F16)}, r"scales must be \[R, G\]"),
        (LOOKUP, {"multipliers": np.array([1])}, "n from 2 to 8"),
        (LOOKUP, {"past_ids": np.zeros((2, 3, 1), F32)}, "past_ids must be"),
        (LOOKUP, {"input_ids": np.array([1, 2])}, "cu_seqlens must be given"),
        (MIXER, {"value": np.zeros((2, 3, 41), F32)}, "value must be"),
        (MIXER, {"past_conv": np.zeros((2, 3, 160), F32)}, "past_conv must be"),
        (MIXER, {"frozen": ints([0, 0])}, "frozen needs state_slots"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(runner, case, bad, message):
    with pytest.raises(REFUSAL, match=message):
        runner.launch_unbound(case.with_inputs(**bad))


@pytest.mark.parametrize("bad", [{"vocab_sizes": 0}, {"head_offsets": -1}, {"head_offsets": 2**62}])
def test_no_row_is_read_outside_the_table(runner, bad):
    case = LOOKUP.with_values(**bad)
    if runner.device == "cuda":
        assert not runner.run(case, shapes=LOOKUP.shapes)["output"].any()
        return
    with pytest.raises(REFUSAL, match="must lie within the table"):
        runner.launch_unbound(case)
