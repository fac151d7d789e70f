import os
from pathlib import Path

from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# For the processes that tests start.
_support = str(Path(__file__).parent.parent / "support")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_support, os.environ.get("PYTHONPATH")]))
if os.environ.get("SHARDINE_TEST_PRETRAINED") != "1":
    os.environ["HF_HUB_OFFLINE"] = "1"


def pytest_runtest_logreport(report):
    """scripts/gpu-check may stop pytest before its summary."""
    if report.failed and "SHARDINE_TEST_SECONDS" in os.environ:
        print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)
