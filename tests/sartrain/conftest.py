import pytest

import sarprep
from tests.support import make_dataset


@pytest.fixture(scope="session")
def small_cache(create_once):
    """Eight training images of 48×64 pixels, one for validation and one for testing, in two classes."""

    def create(directory):
        sarprep.build(source=make_dataset(directory / "source"), cache=directory / "small.zarr", features="none")

    return sarprep.open_cache(create_once("small", create) / "small.zarr")
