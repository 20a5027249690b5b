"""Settings for the whole run."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """Every kernel is compiled by the code under test, and the user's own cache stays as it was."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOLDRY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
