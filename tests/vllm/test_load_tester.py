"""vLLM's load tester against `mmhandoff serve`. It is here because it comes with vLLM."""

from tests.support import services
from tests.vllm.served import benchmark


def test_vllms_benchmark_completes_against_our_own_endpoint(checkpoint, tmp_path):
    ours = [services.ROOT / ".venv/bin/mmhandoff", "serve", "--listen=127.0.0.1:0"]
    with services.Process([*ours, "--model", checkpoint, "--device=cpu"]) as endpoint:
        result = benchmark(f"http://{endpoint.address}", checkpoint, tmp_path, 100, 8)
        metrics = services.scrape(endpoint.address)
    assert result == (100, 0, 800)
    assert metrics["mmhandoff_time_to_first_token_seconds_count"] == 100
