"""A few random kernels with narrow types. `python -m tests.fuzz --kind narrow` runs more."""

import pytest

from tests.fuzz.outcomes import outcome


@pytest.mark.parametrize("seed", range(16))
def test_numpy_agrees_with_the_reference(seed):
    status, detail = outcome("numpy", ("narrow", seed))
    assert status != "failed", detail
