"""The calibrated recipe's parts: its rounding, when that gives way, and its budget."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from ortgdn.export.calibrate import products
from ortgdn.export.calibrate.budget import Offer, choose
from ortgdn.export.calibrate.candidates import Candidates, Seen, round_all
from ortgdn.export.calibrate.head import Divergence
from ortgdn.export.matrix import computed
from ortgdn.export.quantize.compensation import Compensation, is_singular
from ortgdn.export.quantize.rounding import Scheme, dequantise, quantise

WEIGHTS = np.random.default_rng(0).standard_t(8, (300, 256)).astype(np.float32) / 50
SCHEME = Scheme(4, 64, zero_points=True, searched=True)


def lazy(array):
    return computed(*array.shape, array.__getitem__)


def inputs(count, seed, mixing=0):
    """Correlated, with a few channels far larger than the others, as in a real model."""
    mix = np.random.default_rng([mixing]).standard_normal((256, 256)) / np.arange(1, 257)[:, None]
    mix[:, 5::50] *= 30
    return (np.random.default_rng(seed).standard_normal((count, 256)) @ mix).astype(np.float32)


def error(parts, x):
    return np.square(x @ (dequantise(*parts) - WEIGHTS).T).sum()


@pytest.mark.parametrize("scales", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("block", "offset"), [(32, True), (64, False), (128, True)])
def test_compensation_cuts_the_error_on_new_inputs(block, offset, scales):
    scheme, x, new = Scheme(4, block, offset, True), inputs(2048, 1), inputs(256, 2)
    parts = Compensation(x.T @ x, len(x), scheme).quantise(WEIGHTS, scales)
    assert parts[0].max() == 15
    assert offset or (parts[2] == 8).all()
    assert error(parts, new) < 0.1 * error(quantise(WEIGHTS, scheme, scales), new)


def test_rows_of_zeros_and_dead_inputs():
    x, new, weights = inputs(2048, 1), inputs(256, 2), np.vstack([WEIGHTS[:1] * 0, WEIGHTS])
    x[:, :70] = new[:, :70] = 0
    assert not is_singular(x.T @ x)
    parts = Compensation(x.T @ x, len(x), SCHEME).quantise(weights, np.float16)
    assert not dequantise(*parts)[0].any()
    searched = quantise(WEIGHTS, SCHEME, np.float16)
    assert error([part[1:] for part in parts], new) < 0.1 * error(searched, new)


def test_blocks_without_a_spread_stay_exact(tmp_path):
    x, weights = inputs(2048, 1), np.array([[0], [0.25], [-3]], np.float32).repeat(256, 1)
    candidates = Candidates(lazy(weights), [SCHEME], np.float16, tmp_path / "matrix")
    round_all([candidates], Seen(x.T @ x, len(x), inputs(64, 2)))
    np.testing.assert_allclose(candidates.stored[SCHEME].matrix().whole(), weights, rtol=1e-3)


@pytest.mark.parametrize(
    ("x", "held", "compensates"),
    [
        (inputs(2048, 1), inputs(64, 2), True),
        (inputs(20, 1).repeat(100, 0), inputs(20, 1), False),
        (inputs(100, 1), inputs(64, 2), False),
        (inputs(2048, 1) * 0, inputs(64, 2), False),
        (inputs(2048, 1) * np.float32("nan"), inputs(64, 2), False),
        (inputs(2048, 1), inputs(0, 2), False),
        (inputs(2048, 1), np.eye(256, dtype=np.float32), False),
    ],
    ids=["sound", "repeated", "few", "zero", "nan", "none held", "unlike those held"],
)
def test_inputs_that_teach_nothing_leave_the_searched_rounding(x, held, compensates, tmp_path):
    candidates = Candidates(lazy(WEIGHTS), [SCHEME], np.float16, tmp_path / "matrix")
    round_all([candidates], Seen(x.T @ x, len(x), held))
    parts = candidates.stored[SCHEME].parts(np.arange(len(WEIGHTS)))
    searched, outcome = quantise(WEIGHTS, SCHEME, np.float16), candidates.outcome(SCHEME)
    assert all(map(np.array_equal, parts, searched)) != compensates
    assert outcome.compensated == WEIGHTS.size * compensates
    assert outcome.error == pytest.approx(error(parts, held), rel=1e-4)
    assert outcome.error <= outcome.searched_error


def test_bits_go_where_the_loss_is():
    offers = [Offer([40, 45, 50], [loss, 0.8 * loss, 0.6 * loss], 1) for loss in (1, 9, 3)]
    assert choose(offers) == [0, 2, 1]


def test_bits_that_experts_give_up_do_not_slow_each_token():
    dense, experts = Offer([40, 80], [9, 0], 0), Offer([4000, 4500], [1, 0.9], 1, share_read=0.01)
    assert choose([dense, experts]) == [0, 1]
    assert choose([dense, Offer([4000, 4500], [1, 0.9], 1)]) == [1, 0]


@pytest.mark.parametrize("seed", range(20))
def test_a_choice_is_never_larger_or_worse_than_the_searched(seed):
    random = np.random.default_rng(seed)
    offers = [
        Offer(size * np.array([41, 43, 46, 81]), random.random(4), int(random.integers(4)))
        for size in random.integers(1, 30, 5)
    ]
    chosen = choose(offers)
    for values in ([offer.bits for offer in offers], [offer.losses for offer in offers]):
        ours = sum(itertools.starmap(np.take, zip(values, chosen, strict=True)))
        assert ours <= sum(each[o.searched] for each, o in zip(values, offers, strict=True))


def test_a_price_is_the_kl_divergence():
    hidden = np.random.default_rng(0).standard_normal((200, 256), np.float32) * 5
    rounded = dequantise(*quantise(WEIGHTS, SCHEME, np.float16))
    p, q = (np.exp(hidden @ head.T, dtype="f8") for head in (WEIGHTS, rounded))
    p, q = p / p.sum(1, keepdims=True), q / q.sum(1, keepdims=True)
    price = Divergence(lazy(WEIGHTS), hidden).of_head(lazy(rounded))
    assert price == pytest.approx((p * np.log(p / q)).sum(1).mean(), rel=0.03)


def test_products_in_a_session(device, monkeypatch):
    monkeypatch.setattr(products, "_ROWS_A_RUN", 100)
    multiply, x = products.in_a_session(device), inputs(150, 1)
    np.testing.assert_allclose(multiply(x, WEIGHTS), x @ WEIGHTS.T, atol=1e-3)
    np.testing.assert_allclose(multiply(x.T, x.T), x.T @ x, rtol=1e-3, atol=0.1)
