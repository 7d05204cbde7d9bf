"""docker/kustomize's arguments, variables and volumes, in both images, with a tiny model."""

import asyncio
import itertools
import json
from contextlib import suppress
from urllib.parse import urlencode

import pytest

from mmhandoff.client import AsyncClient
from tests.images import files as deployed
from tests.images.pods import SECRETS, USER, Pods, commands_in
from tests.support import services
from tests.support.chats import ask
from tests.support.chats import image as picture
from tests.support.fronts import EngineServer
from tests.support.meters import Meters
from tests.vllm.environment import ENVIRONMENT

pytestmark = pytest.mark.timeout(3600)  # the first test waits for the builds

ENGINE, FIRST, SECOND = "127.0.0.2", "127.0.0.3", "127.0.0.4"
SECONDS = 300  # to end a hang
# What lets vLLM start quickly on a CPU.
SMALL = "--enforce-eager", "--block-size=32", "--gpu-memory-utilization=0.1", "--max-num-seqs=16"
SMALL += (f"--kv-cache-memory-bytes={64 << 20}", "--skip-mm-profiling")


@pytest.fixture
def pods(tmp_path, qwen):
    with Pods(tmp_path, qwen.folder, DTYPE="float32", MAX_MODEL_LEN="4096") as started:
        yield started


def start_encoder(pods, image, ip, *flags):
    return pods.start("encoder", image, ip, "--device=cpu", *flags, OMP_NUM_THREADS="1")


async def stop(pod):
    [inside] = commands_in(pod)
    assert set(inside.uids()) == {USER}
    inside.terminate()
    assert await asyncio.to_thread(pod.process.wait, SECONDS) == 0


async def test_the_engine_follows_its_encoders_by_name_and_both_drain(
    pods, image, vllm_image, qwen, files
):
    seeds = itertools.count()

    async def chat():
        request = ask(picture(files.picture(next(seeds), 256, 256)))
        assert await front.differences(request, qwen.oracle) == []

    first, second = (start_encoder(pods, image, ip, "--inline-bytes=0") for ip in (FIRST, SECOND))
    engine = pods.start("engine", vllm_image, ENGINE, *SMALL, **ENVIRONMENT)
    meters = Meters([pods.address("encoder", ip, "metrics") for ip in (FIRST, SECOND)])
    address, key = pods.address("engine", ENGINE, "http"), SECRETS["mmhandoff-api-key"]["key"]
    front = EngineServer(engine.process, address, "/opt/model", qwen.folder, key)
    async with front.client:
        await front.until_up()  # with no encoder in DNS
        assert [first.address, second.address] == [
            pods.address("encoder", ip, "grpc") for ip in (FIRST, SECOND)
        ]
        assert services.get(address, "/v1/models")[0] == 401
        assert await front.differences(ask("No media"), qwen.oracle) == []

        pods.publish(FIRST)
        assert await front.differences(files.mixed(mm_processor_kwargs={}), qwen.oracle) == []
        assert await meters.total("row_bytes_total:bulk_socket") > 0
        assert (await meters.each("items_total"))[1] == 0

        async def has_used_the_second():
            await chat()
            return (await meters.each("calls_total:OK:Encode"))[1] > 0

        pods.publish(FIRST, SECOND)
        await services.eventually(has_used_the_second, SECONDS)
        await front.check_items_are_shared(files, qwen.oracle, meters)

        pods.publish(SECOND)
        stopping = asyncio.create_task(stop(first))
        while not stopping.done():
            await chat()
        await stopping
        await chat()

        request = ask(picture(files.picture()), max_tokens=500, ignore_eos=True)
        stream = await front.create(request, stream=True, stream_options={"include_usage": True})
        await anext(stream)
        stopping = asyncio.create_task(stop(engine))
        assert [each async for each in stream][-1].usage.completion_tokens == 500
        await stopping
    await stop(second)


async def test_each_signal_of_the_autoscaler_is_zero_then_above_its_target_then_zero(
    pods, image, files, tmp_path
):
    """The adapter's rules are run on a real Prometheus, over 5 s in place of a minute."""
    encoder, page = start_encoder(pods, image, FIRST), services.free_address()
    labels = {"namespace": "serving", "pod": "encoder-1"}  # which the Prometheus Operator adds
    target = {"targets": [pods.address("encoder", FIRST, "metrics")], "labels": labels}
    job = {"job_name": "encoder", "scrape_interval": "1s", "static_configs": [target]}
    (config := tmp_path / "prometheus.yaml").write_text(json.dumps({"scrape_configs": [job]}))
    command = [deployed.CLUSTER / "prometheus", f"--config.file={config}"]
    command += [f"--web.listen-address={page}", f"--storage.tsdb.path={tmp_path}/series"]
    pods.enter_context(services.Process(command))
    metrics = pods.objects["HorizontalPodAutoscaler"]["encoder"]["spec"]["metrics"]
    targets = {
        each["pods"]["metric"]["name"]: float(
            each["pods"]["target"]["averageValue"].replace("m", "e-3")
        )
        for each in metrics
    }

    def query(text):
        with suppress(OSError):
            status, body = services.get(page, "/api/v1/query?" + urlencode({"query": text}))
            assert status in (200, 503), body
            return json.loads(body)["data"]["result"] if status == 200 else []
        return []

    def signal(rule):
        """None until Prometheus has it."""
        if not (series := query(rule["seriesQuery"])):
            return None
        text = rule["metricsQuery"].replace("[1m]", "[5s]").replace("<<.GroupBy>>", "pod")
        text = text.replace("<<.Series>>", series[0]["metric"]["__name__"])
        text = text.replace("<<.LabelMatchers>>", 'namespace="serving",pod="encoder-1"')
        return next((float(each["value"][1]) for each in query(text)), None)

    async def until(condition):
        rules = deployed.adapter_rules()

        async def holds():
            await asyncio.sleep(0.5)
            read = {name: await asyncio.to_thread(signal, rule) for name, rule in rules.items()}
            print(read)
            return all(n is not None and condition(n, targets[name]) for name, n in read.items())

        await services.eventually(holds, SECONDS)

    async def keep_encoding(caller):
        for number in itertools.count():
            request = ask(picture(files.picture(0, 1024, 1024)), cache_salt=f"{caller}-{number}")
            async with await client.encode(request):
                pass

    token = SECRETS["mmhandoff-token"]["token"]
    async with AsyncClient(encoder=encoder.address, token=token) as client:
        await until(lambda value, _: value == 0)
        load = asyncio.gather(*map(keep_encoding, range(16)))
        try:
            await until(lambda value, target: load.done() or value > target)
        finally:
            load.cancel()
        with suppress(asyncio.CancelledError):
            await load
        await until(lambda value, _: value == 0)
