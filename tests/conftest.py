import os

import pytest

from queuety_core import Queuety
from queuety_core.testing import sandbox

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    CDK_DISABLE_CLI_TELEMETRY="true",
)


@pytest.fixture(params=["sqlite", "moto"])
def backend(request):
    return request.param


@pytest.fixture
def q(tmp_path):
    return Queuety(tmp_path / "queuety.db")


@pytest.fixture
def box(q, backend):
    with sandbox(q, backend) as box:
        yield box
