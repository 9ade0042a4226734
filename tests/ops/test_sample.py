"""Sample against its reference, token for token, and the reference against the distribution."""

import numpy as np
import pytest

from ortgdn.reference.sampling import distribution
from support.op_case import BF16, DTYPES, F32
from support.op_runner import CPU, REFUSAL
from support.op_sampling import check_sample, logits, sample_case
from support.statistics import assert_distributed_as

FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 20},
    {"top_k": 3000},
    {"top_p": 0.9},
    {"top_p": 1e-6},
    {"min_p": 0.05},
    {"top_k": 20, "top_p": 0.7, "min_p": 0.2},
]
QUARTET = np.log([0.1, 0.4, 0.2, 0.3]).astype(F32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 33, 2048, 2049, 248320])
def test_greedy_takes_the_first_highest(runner, dtype, size):
    x = logits(3, size, dtype)
    x[1, [size // 2, -1]] = 99
    assert check_sample(runner, sample_case(x[None]))["tokens"][1] == size // 2


@pytest.mark.parametrize(("dtype", "size"), [(F32, 7), (F32, 5000), (BF16, 5000), (BF16, 248320)])
def test_each_row_has_its_own_settings(runner, dtype, size):
    temperatures = (0, 1e-9, 0.6, 1, 40) if size < 10**5 else (1,)
    rows = [{"temperature": t, **filters} for t in temperatures for filters in FILTERS]
    rows = [row | {"seed": 2**63 + i, "alternatives": i % 22 - 1} for i, row in enumerate(rows)]
    check_sample(runner, sample_case(logits(len(rows), size, dtype), rows))


def test_penalties_biases_and_masks(runner):
    x = logits(1, 5000).repeat(60, axis=0)
    top, rng = np.argsort(-x[0])[:12], np.random.default_rng(0)
    rows = [
        {
            "temperature": row % 2,
            "presence": rng.uniform(-1, 2),
            "frequency": rng.uniform(0, 1),
            "repetition": rng.uniform(0.8, 1.5),
            "adjustments": {t: (rng.integers(-1, 4), rng.normal()) for t in rng.choice(top, 6)},
            "alternatives": 2,
            **({"allowed": [*rng.choice(top, 4), 4999]} if row % 3 == 0 else {}),
        }
        for row in range(60)
    ]
    drafts = [-1 if row % 4 == 3 else rng.choice(top[:3]) for row in range(60)]
    uncounted = {"drafts": drafts, "latest": rng.choice([-1, *top[:3]], 60)}
    outputs = check_sample(runner, sample_case(x, rows, first_rows=range(0, 60, 4), **uncounted))
    assert len(set(outputs["tokens"])) > 5


def test_penalties_by_hand(runner):
    x = np.array([[4, 3, -1, -1.5]] * 4, F32)
    rows = [
        {"repetition": 2, "presence": 9, "adjustments": {0: (0, 0)}},
        {"frequency": 0.4, "presence": 0.1, "adjustments": {0: (2, 0), 1: (-1, 0)}},
        {"frequency": 0.4, "presence": 0.3, "adjustments": {0: (2, 0)}},
        {"repetition": 2, "adjustments": {2: (0, 0)}, "allowed": [2, 3]},
    ]
    assert check_sample(runner, sample_case(x, rows))["tokens"].tolist() == [1, 0, 1, 3]
    later = sample_case(x, rows, latest=[1, 0, 1, -1])
    assert check_sample(runner, later)["tokens"].tolist() == [0, 1, 0, 3]


@pytest.mark.parametrize("cut", [{"top_k": 1}, {"top_p": 0.1}])
def test_a_slight_penalty_on_the_latest_token_breaks_a_tie(runner, cut):
    x = np.array([[3, 3, 0]] * 32, BF16)
    rows = [{"temperature": 1, "presence": (-1) ** i * 1e-5, "seed": i, **cut} for i in range(32)]
    tokens = check_sample(runner, sample_case(x, rows, latest=[0] * 32))["tokens"]
    assert tokens.tolist() == [1, 0] * 16


def test_drafts_stand_up_to_the_first_wrong_one(runner):
    x = np.eye(9, dtype=F32)
    case = sample_case(x, drafts=[0, 1, -1, -1, 4, 0, 6, -1, -1], first_rows=[0, 3, 4, -1, 5])
    assert check_sample(runner, case)["accepted"].tolist() == [3, 0, 2, 0, 1]


@pytest.mark.parametrize(
    "rows", [None, [{}] * 5, [{"temperature": 1, "top_k": 5, "top_p": 0.9}] * 5]
)
def test_a_row_that_is_not_finite_fails_alone(runner, rows):
    x = logits(5, 5000, BF16)
    x[0, 4321], x[1, 0], x[2], x[3, :4000] = np.nan, np.inf, -np.inf, -np.inf
    tokens = check_sample(runner, sample_case(x, rows))["tokens"]
    assert (tokens < 0).tolist() == [True, True, True, False, False]


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "min_p": 0.3}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_draws_follow_the_distribution(runner, settings, expected, vary):
    np.testing.assert_allclose(distribution(QUARTET, **settings), expected, atol=1e-6)
    rows = [settings | {"seed": 3, vary: index} for index in range(3000)]
    case = sample_case(np.tile(QUARTET, (len(rows), 1)), rows)
    shapes = {"tokens": [3000], "accepted": [0], "logprobs": [3000, 21], "alternatives": [3000, 20]}
    assert_distributed_as(runner.run(case, shapes=shapes)["tokens"], dict(enumerate(expected)))


def test_rejection_undoes_a_bad_drafter_s_bias(runner):
    proposal = np.array([0.5, 0.0, 0.25, 0.25])
    drafts = np.random.default_rng(0).choice(4, 3000, p=proposal)
    rows = [{"temperature": 1, "top_k": 3, "proposal": proposal}] * len(drafts)
    case = sample_case(np.tile(QUARTET, (len(rows), 1)), rows, drafts=drafts)
    tokens = check_sample(runner, case)["tokens"]
    assert_distributed_as(tokens, {1: 4 / 9, 2: 2 / 9, 3: 3 / 9})
    assert (tokens == drafts).mean() == pytest.approx(2 / 9 + 0.25, abs=0.03)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"temperature": -1}, "temperature >= 0"),
        ({"alternatives": 21}, "at most 20"),
        ({"adjustments": {4: (1, 0)}}, "tokens below V"),
    ],
)
def test_refusals(row, message):
    with pytest.raises(REFUSAL, match=message):
        CPU.launch_unbound(sample_case(QUARTET[None], [row]))
