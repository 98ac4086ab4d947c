import pytest


@pytest.fixture(autouse=True)
def keep_batch_size(request, monkeypatch):
    """Keep finished rows in their batch, since each smaller size would be compiled. `allow_shrinking` opts out."""
    if "allow_shrinking" not in request.fixturenames:
        monkeypatch.setattr("rage.engine.scheduler.Scheduler.shrink_batch", lambda scheduler: None)


@pytest.fixture
def allow_shrinking():
    """Let the engine drop finished rows, as it does outside these tests."""
