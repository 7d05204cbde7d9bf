"""vLLM's HTTP server as a process, and what its tests share."""

import asyncio
import json
import shlex
import signal
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import anthropic
import openai
import psutil
import pytest
from tokenizers import Tokenizer

from tests.support import services
from tests.support.fronts import Front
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
    def __init__(self, folder, *flags):
        super().__init__([page := services.free_address()])
        self.process = services.encoder_from_main(
            folder, f"--metrics-listen={page}", "--drain-seconds=0", *flags
        )


class Server(Front):
    def __init__(self, process, address, model, checkpoint):
        vocabulary = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        ids = range(vocabulary.get_vocab_size())
        self._no_spaces = {id: -100 for id in ids if vocabulary.decode([id]).isspace()}
        self.process, self.address, self.url = process, address, f"http://{address}"
        options = {"api_key": API_KEY, "max_retries": 0}
        super().__init__(openai.AsyncOpenAI(base_url=f"{self.url}/v1", **options), model)
        self.anthropic = anthropic.AsyncAnthropic(
            base_url=self.url, auth_token=API_KEY, max_retries=0
        )

    async def create(self, request, **options):
        # vLLM's grammars allow any amount of white space, which a random model writes for ever.
        if "response_format" in options or isinstance(options.get("tool_choice"), dict):
            options["logit_bias"] = self._no_spaces
        return await super().create(request, **options)

    async def post(self, path, body):
        body = {"model": self.model} | body
        return await self.client.post(self.url + path, body=body, cast_to=object)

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

        async def is_up():
            assert running.process.poll() is None, "vLLM did not start"
            with suppress(OSError):
                return (await asyncio.to_thread(services.get, address, "/health"))[0] == 200
            return await asyncio.sleep(0.2, False)

        await services.eventually(is_up, 500)
        model = config.get("served_model_name", str(checkpoint))
        started = Server(running.process, address, model, checkpoint)
        async with started.client, started.anthropic:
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


@contextmanager
def failing(status, *words):
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError)) as caught:
        yield caught
    assert caught.value.status_code == status, caught.value
    assert [word for word in words if word not in caught.value.message] == [], caught.value
