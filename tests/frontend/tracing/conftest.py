import numpy as np
import pytest

from foldry.frontend.tracing.pending import Pending


@pytest.fixture(params=[1, 50_000], ids=["small", "large"])
def x(request):
    """Its mean is 4 and its median 2."""
    return np.tile([1.0, 2.0, 9.0], request.param)


@pytest.fixture
def launches(monkeypatch):
    """For each batch that an open function has run as kernels, the shapes that it stored."""
    found, launch = [], Pending._launch

    def noting(self, places, stored):
        launch(self, places, stored)
        if stored[0].value is not None:
            found.append([np.shape(each.value) for each in stored])

    monkeypatch.setattr(Pending, "_launch", noting)
    return found
