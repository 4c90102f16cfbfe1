import ml_dtypes
import numpy as np
import pytest

from ttchop.records.job import Tolerance
from ttchop.targets.worker.compare import compare

X = np.random.default_rng(0).standard_normal(4096).astype(np.float32)
INF, NAN = np.inf, np.nan


def held(want, got, level="device", pcc=0.99, max_error=None, **more):
    return compare(level, [np.asarray(want)], [np.asarray(got)], Tolerance(pcc, max_error), **more)


def test_integers_and_booleans_must_be_equal():
    want = np.arange(2000)
    assert held(want, want).passed
    assert held(want, np.where(want == 1900, 1904, want)).detail == (
        "1 of 2000 values differ; the first is 1904, not 1900"
    )
    assert not held([2**60], [2**60 + 1]).passed
    assert not held([True, False], [True, True]).passed


def test_correlation_alone_would_miss_a_dropped_sigmoid_or_a_scale():
    for want, got in ((1 / (1 + np.exp(-X)), X), (X, 2 * X)):
        found = held(want, got)
        assert found.pcc > 0.99
        assert found.detail.startswith("the largest error is")


def test_the_error_bound_alone_would_miss_noise_beside_an_outlier():
    want = np.append(X, np.float32(200))
    assert held(want, np.append(X[::-1], np.float32(200))).detail.startswith("PCC is")


def test_the_bound_fits_the_dtype_and_the_level():
    rounded = X.astype(ml_dtypes.bfloat16).astype(np.float32)
    assert held(X, rounded).passed
    assert not held(X, rounded, "export").passed
    assert held(X, rounded, "export", coarsest=2).passed
    assert held(X.astype(ml_dtypes.bfloat16), (X * 1.02).astype(ml_dtypes.bfloat16), "export").passed


def test_both_limits_can_be_set():
    noisy = X + 0.3 * X[::-1]
    assert not held(X, noisy, max_error=1).passed
    assert not held(X, noisy, pcc=0.9).passed
    assert held(X, noisy, pcc=0.9, max_error=1).passed


@pytest.mark.parametrize(
    ("want", "got", "passed"),
    [(NAN, NAN, True), (INF, INF, True), (-3.4e38, -INF, True)]
    + [(want, got, False) for want, got in ((1, NAN), (NAN, 1), (INF, -INF), (INF, NAN), (1, INF))],
)
def test_nan_and_inf_must_be_in_the_same_places(want, got, passed):
    assert held([want, *X], [got, *X]).passed == passed


def test_a_mask_value_does_not_hide_errors():
    assert not held([-3.4e38, *X], [-3.4e38, *(2 * X)]).passed


@pytest.mark.parametrize("want", [np.zeros(8), 5 + X / 1000, np.float32(3), np.ones(8, int), np.zeros(0)])
def test_a_constant_result_is_weak_evidence(want):
    found = held(want, want)
    assert (found.passed, found.pcc, found.weak) == (True, None, "the result is nearly constant")


def test_a_constant_result_can_still_be_wrong():
    assert not held(np.zeros(8), np.ones(8)).passed
    assert held(X, np.zeros_like(X)).pcc == 0


def test_only_the_shapes_of_random_results_count():
    found = held(X, -X, random=True)
    assert found.passed and "random" in found.weak
    assert held(X, X[:5], random=True).detail == "the shape is (5,), not (4096,)"


def test_both_parts_of_complex_numbers_count():
    want = (X + 1j * X).astype(np.complex64)
    assert held(want, want).passed
    assert not held(want, want.conj()).passed


def test_the_worst_result_decides_and_unknown_ones_are_skipped():
    tolerance = Tolerance(0.99, None)
    assert not compare("device", [X, X], [X, -X], tolerance).passed
    found = compare("device", [X, None, X], [X, -X, X * 1.01], tolerance)
    assert (found.passed, found.max_error, found.weak) == (True, pytest.approx(0.01, rel=1e-3), "")
