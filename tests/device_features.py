"""Asks for a device's features by name. A name that no device can have fails the test, where it would else skip it."""

import pytest

from vkattn.runtime.capabilities import FEATURES


def has(device, *features):
    assert set(features) <= FEATURES, f"not all of {features} are features"
    return set(features) <= device.capabilities.features


def needs(device, *features):
    if missing := [feature for feature in features if not has(device, feature)]:
        pytest.skip(f"the device lacks {', '.join(missing)}")
