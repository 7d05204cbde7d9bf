"""vLLM's HTTP server as a process, and what its tests share."""

import json
import shlex
import signal
import sys
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path

import anthropic
import openai
import psutil

from tests.support import fronts, services
from tests.support.fronts import EngineServer
from tests.support.meters import Meters
from tests.vllm.environment import SMALL

VLLM = Path(sys.executable).with_name("vllm")
API_KEY = "for-the-tests"
# The context is all that the model has, so an answer with `LONG` outlasts any test.
CONFIG = SMALL | {
    "max_model_len": 16384,
    "dtype": "float32",
    "host": "127.0.0.1",
    "api_key": API_KEY,
    "disable_uvicorn_access_log": True,
    "enable_auto_tool_choice": True,
    "tool_call_parser": "hermes",
}
# Left alone, a random model sometimes begins with a tag, and vLLM's parsers then send nothing.
PLAIN = {"logit_bias": {"40": 100}}
LONG = {"max_tokens": 14000, "ignore_eos": True, **PLAIN}


def plain_line(folder, **settings):
    """The words after `vllm serve` in the manual, for another folder and other encoders."""
    manual = (services.ROOT / "docs/vllm-serve.md").read_text()
    line = manual.split("```sh\nvllm serve ")[1].split("```")[0]
    _, *words = shlex.split(line.replace("\\\n", ""))
    index = words.index("--ec-transfer-config") + 1
    transfer = json.loads(words[index])
    transfer["ec_connector_extra_config"] |= settings
    words[index] = json.dumps(transfer)
    return [str(folder), *words]


async def stamp(request, call_next):
    """An operator's own middleware."""
    response = await call_next(request)
    response.headers["x-stamp"] = "seen"
    return response


class Encoder(Meters):
    def __init__(self, folder, *flags, **options):
        super().__init__([page := services.free_address()])
        self.process = services.encoder_from_main(
            folder, f"--metrics-listen={page}", "--drain-seconds=0", *flags, **options
        )


class Server(EngineServer):
    def __init__(self, process, address, model, checkpoint):
        super().__init__(process, address, model, checkpoint, API_KEY)
        self.anthropic = anthropic.AsyncAnthropic(
            base_url=self.url, auth_token=API_KEY, max_retries=0
        )

    async def post(self, path, body):
        return await super().post(path, {"model": self.model} | body)

    def metric(self, name):
        found = services.scrape(self.address).items()
        return sum(value for key, value in found if key.startswith(f"vllm:{name}:"))

    @contextmanager
    def paused(self):
        """Its scheduler stands still, so requests wait with their rows not yet fetched."""
        children = psutil.Process(self.process.pid).children()
        [core] = [each for each in children if "EngineCor" in each.name()]
        core.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            core.send_signal(signal.SIGCONT)


@asynccontextmanager
async def server(command, folder, checkpoint, config, **environment):
    """`config` goes in a file, as vLLM's own flags may."""
    address, path = services.free_address(), folder / "config.yaml"
    path.write_text(json.dumps(CONFIG | config | {"port": int(address.split(":")[1])}))
    environment |= {"VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    with services.Process([*command, "--config", path], **environment) as running:
        model = config.get("served_model_name", str(checkpoint))
        started = Server(running.process, address, model, checkpoint)
        async with started.client, started.anthropic:
            await started.until_up()
            yield started


def benchmark(url, model, folder, num_prompts, output_tokens, *flags):
    """`vllm bench serve` with images: the requests completed, those failed, and the tokens."""
    command = [VLLM, "bench", "serve", "--base-url", url, "--model", model, *flags]
    command += ["--backend=openai-chat", "--endpoint=/v1/chat/completions", "--ignore-eos"]
    command += ["--dataset-name=random-mm", f"--num-prompts={num_prompts}", "--random-input-len=16"]
    command += [f"--random-output-len={output_tokens}"]
    command += ["--random-mm-bucket-config={(64, 96, 1): 1.0}"]
    command += ["--save-result", "--result-dir", folder, "--result-filename=result.json"]
    with services.Process(command, OPENAI_API_KEY=API_KEY) as bench:
        bench.process.communicate()
    result = json.loads((folder / "result.json").read_text())
    return result["completed"], result["failed"], result["total_output_tokens"]


failing = partial(fronts.failing, kind=(openai.APIStatusError, anthropic.APIStatusError))
