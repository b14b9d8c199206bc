import os

import pytest


def pytest_runtest_setup(item):
    if item.get_closest_marker("real") and not os.environ.get("RBC_DATA"):
        pytest.skip("set RBC_DATA to a copy of the open data")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """No test reads a stored result, or leaves one in the checkout."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("RBC_CACHE", str(folder))
    return folder
