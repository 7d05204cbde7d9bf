"""SGLang on a CPU, as the commands start it."""

import json
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import psutil

from mmhandoff.client import AsyncClient
from tests.support import services

MMHANDOFF = services.ROOT / ".venv-sglang/bin/mmhandoff"
ON_A_CPU = {
    "PYTHONPATH": str(Path(__file__).with_name("kernels")),
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "SGLANG_MAMBA_CONV_DTYPE": "float32",  # or Qwen3.5 keeps one of its states in bfloat16
    "DO_NOT_TRACK": "1",
}
SMALL = {
    "attention_backend": "torch_native",
    "mm_attention_backend": "sdpa",
    "disable_overlap_schedule": True,
    "max_total_tokens": 4096,
}


def on_loopback(folder):
    """What the prefill service sets by itself."""
    return {
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (folder / "ranks").as_uri(),
    }


def scheduler_of(process):
    [found] = [each for each in psutil.Process(process.pid).children() if "sched" in each.name()]
    return found


def prefill(folder, *flags, arguments=(), **options):
    command = [MMHANDOFF, "prefill", "--engine=sglang", "--model", folder, "--listen=127.0.0.1:0"]
    command += ["--drain-seconds=0", f"--engine-args={json.dumps(SMALL | dict(arguments))}"]
    return services.Process([*command, *flags], **ON_A_CPU | options)


@asynccontextmanager
async def started(model, *flags, **arguments):
    with prefill(model.folder, *flags, arguments=arguments) as service:
        async with (
            services.encoder_here(model.encoder) as encoder,
            AsyncClient(encoder=encoder, prefill=service.address) as client,
        ):
            yield SimpleNamespace(client=client, process=service.process)
