"""vLLM's load tester against `mmhandoff serve`. It is here because it comes with vLLM."""

import json

from tests.support import services
from tests.vllm.served import VLLM


def test_vllms_benchmark_completes_against_our_own_endpoint(checkpoint, tmp_path):
    ours = [services.ROOT / ".venv/bin/mmhandoff", "serve", "--listen=127.0.0.1:0"]
    with services.Process([*ours, "--model", checkpoint, "--device=cpu"]) as endpoint:
        command = [VLLM, "bench", "serve", f"--base-url=http://{endpoint.address}"]
        command += ["--backend=openai-chat", "--endpoint=/v1/chat/completions", "--ignore-eos"]
        command += ["--model", checkpoint, "--dataset-name=random-mm", "--num-prompts=100"]
        command += ["--random-input-len=16", "--random-output-len=8"]
        command += ["--random-mm-bucket-config={(64, 96, 1): 1.0}"]
        command += ["--save-result", "--result-dir", tmp_path, "--result-filename=result.json"]
        with services.Process(command) as bench:
            bench.process.communicate()
        metrics = services.scrape(endpoint.address)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["failed"], result["total_output_tokens"]) == (100, 0, 800)
    assert metrics["mmhandoff_time_to_first_token_seconds_count"] == 100
