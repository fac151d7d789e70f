import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import s3

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Outside the `bucket` fixture, an S3 URL must find no credentials, and must look for none.
for _name in [each for each in os.environ if each.startswith("AWS_")]:
    del os.environ[_name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
# For the processes that tests start.
_support = str(Path(__file__).parent.parent / "support")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_support, os.environ.get("PYTHONPATH")]))
if os.environ.get("SHARDINE_TEST_PRETRAINED") != "1":
    os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def s3_server():
    with s3.running() as server:
        yield server


@pytest.fixture
def bucket(s3_server):
    return s3_server.new_bucket()


def pytest_runtest_logreport(report):
    """scripts/gpu-check may stop pytest before its summary."""
    if report.failed and "SHARDINE_TEST_SECONDS" in os.environ:
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)
