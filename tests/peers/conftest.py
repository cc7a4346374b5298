import uuid

import pytest
import servers


@pytest.fixture
def triq(tmp_path):
    with servers.triq(tmp_path) as broker:
        yield broker


@pytest.fixture
def name():
    """For what a test makes on a broker that it shares with other tests."""
    return f"t{uuid.uuid4().hex[:8]}"
