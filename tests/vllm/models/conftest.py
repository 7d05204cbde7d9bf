from unittest.mock import patch

import pytest

from tests.vllm.models.newer import Models


@pytest.fixture(scope="package")
def models():
    # vLLM inspects each new class in a process of its own, and collects garbage ten times for each
    # engine. Either takes longer than the rest of a model's test.
    inspection = "vllm.model_executor.models.registry._run_in_subprocess"
    with Models() as running, patch(inspection, lambda inspect: inspect()), patch("gc.collect"):
        yield running
