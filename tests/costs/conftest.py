import pytest


@pytest.fixture(params=["cpu", "h100"])
def on(request):
    """Each compiler, since the two write different programs."""
    if request.param != "cpu":
        request.getfixturevalue("cuda_plugin")
    return request.param
