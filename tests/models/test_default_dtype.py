"""The default weight dtype for each device type."""

from types import SimpleNamespace

import pytest

from rage.backend.dtypes import get_default_dtype


@pytest.mark.parametrize(
    ("device_attributes", "expected"),
    [
        ({"platform": "cpu"}, "float32"),
        ({"platform": "tpu"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "7.5"}, "float32"),
        ({"platform": "gpu", "compute_capability": "8.0"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "12.0"}, "bfloat16"),
        ({"platform": "gpu", "compute_capability": "gfx90a"}, "bfloat16"),
    ],
)
def test_default_dtype_is_bfloat16_only_with_hardware_support(device_attributes, expected):
    assert get_default_dtype(SimpleNamespace(**device_attributes)) == expected
