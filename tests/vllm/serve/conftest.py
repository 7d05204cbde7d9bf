"""One `mmhandoff vllm serve` with two encoders. It is slow to start, so these tests share it."""

import pytest

from tests.support import services
from tests.support.chats import ask, image
from tests.support.fronts import with_data_urls
from tests.support.media_host import MediaHost
from tests.support.meters import Meters
from tests.vllm import served

HELD_ROWS = 2048  # of 1 KiB each


@pytest.fixture(scope="package")
async def host(files):
    async with MediaHost(files.folder) as running:
        yield running


@pytest.fixture(scope="package")
def encoders(checkpoint, host, tmp_path_factory):
    """No lease expires while the tests run."""
    flags = ["--lease-seconds=3600", f"--allow-media-host={host.address}"]
    flags += [f"--allow-media-host={host.address.replace('127.0.0.1', 'localhost')}"]
    flags += ["--inline-bytes=2048"]
    with (log := tmp_path_factory.mktemp("encoders") / "log").open("a") as file:
        one, other = (served.Encoder(checkpoint, *flags, log=file) for _ in range(2))
    with one.process, other.process:
        both = Meters(one.pages + other.pages)
        both.log = log
        both.addresses = [one.process.address, other.process.address]
        yield both


@pytest.fixture(scope="package")
async def front(checkpoint, encoders, tmp_path_factory):
    command = [services.MMHANDOFF, "vllm", "serve", checkpoint, "-tp", "1"]
    for address in encoders.addresses:
        # Not the name that it advertises, which the workers are therefore not allowed to call.
        command += ["--encoder", address.replace("127.0.0.1", "localhost")]
    command += [f"--max-held-bytes={HELD_ROWS << 10}", "--reserve-seconds=0"]
    command += ["--limit-mm-per-prompt.video", "2", "--middleware", "tests.vllm.served.stamp"]
    config = {
        "tool_strict_level": "parameter",
        "reasoning_parser": "qwen3",
        "default_chat_template_kwargs": {"enable_thinking": False},
        "trust_request_mm_kwargs": True,
        "trust_request_chat_template": True,
        "allowed_media_domains": ["127.0.0.1"],
        "enable_prompt_tokens_details": True,
    }
    environment = {"PYTHONPATH": str(services.ROOT), "VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    folder = tmp_path_factory.mktemp("front")
    async with served.server(command, folder, checkpoint, config, **environment) as running:
        yield running


@pytest.fixture(autouse=True)
async def no_lease_is_left(encoders, front):
    yield
    await encoders.until_idle()


@pytest.fixture
def picture(files):
    return with_data_urls(image(files.picture()))["image_url"]["url"]


@pytest.fixture
def question(files):
    return ask(image(files.picture()), "What is this?")
