import numpy as np
import pytest

import nnlab


def test_digits(digits):
    (x, y), (test_x, test_y) = digits.train, digits.test
    assert (x.shape, test_x.shape) == ((1442, 64), (355, 64))
    assert (x.min(), x.max()) == (0, 1)
    counts = np.bincount(y) + np.bincount(test_y)
    assert counts.tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert not {row.tobytes() for row in x} & {row.tobytes() for row in test_x}
    assert "CC BY 4.0" in repr(digits)


def test_sunspots_test_years_follow_the_training_years():
    data = nnlab.datasets.sunspots()
    (x, y), (test_x, test_y) = data.train, data.test
    assert (x.shape, y.shape, test_x.shape) == ((209, 12), (209, 1), (88, 12))
    np.testing.assert_allclose(200 * x[0, :3], [5, 11, 16], rtol=1e-6)  # 1700 to 1702
    np.testing.assert_array_equal(test_x[0], y[-12:, 0])
    assert 200 * test_y[1957 - 1921, 0] == pytest.approx(190.2)
    with pytest.raises(ValueError, match="lags"):
        nnlab.datasets.sunspots(lags=221)
