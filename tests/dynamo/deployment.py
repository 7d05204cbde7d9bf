"""A model of its own behind the front end. Its back ends are synthetic, and so start quickly.

A right answer proves every row. Leases last an hour and nothing is cached, so bytes that an encoder
no longer holds were released.
"""

import asyncio
import json

from dynamo.runtime import Context

from mmhandoff.client import AsyncClient
from tests.dynamo.cluster import data_url
from tests.support.chats import ask, video
from tests.support.services import eventually, free_address, held_bytes, until_metric
from tests.support.synthetic import NUM_TOKENS, recipe

QUICK = recipe(4, seed=1)
ENDLESS = recipe(1, steps=5000, seed=2, seconds=0.2)


class Deployment:
    def __init__(self, cluster, rig, runtime, model, stack):
        self._prefill_page = free_address()
        self.model, self.sidecars, self.workers = model, {}, {}
        self._cluster, self._rig, self._runtime, self._stack = cluster, rig, runtime, stack

    def start_sidecar(self, name, *flags):
        kind = "prefill" if name == "prefill" else "encoder"
        own = ["--lease-seconds=3600", "--cache-bytes=0"] * (kind == "encoder")
        log = self._stack.enter_context((self._rig.folder / f"{name}.log").open("w"))
        sidecar = self._rig.process(kind, *own, *flags, log=log)
        self.sidecars[name] = self._stack.enter_context(sidecar)

    def start_worker(self, name, *flags, **environment):
        role, kind = ("generate", "prefill") if name == "prefill" else ("encode", "encoder")
        own = [f"--{kind}={self.sidecars[name].address}", f"--model-name={self.model}"]
        worker = self._cluster.worker(role, *own, *flags, **environment)
        self.workers[name] = self._stack.enter_context(worker)

    async def start(self, *encoders, prefill=(), encoder=(), worker=()):
        for name in encoders:
            self.start_sidecar(name, *encoder)
        self.start_sidecar("prefill", f"--metrics-listen={self._prefill_page}", *prefill)
        for name in self.sidecars:
            self.start_worker(name, *worker)
        await self.until_it_answers()

    async def until_it_answers(self):
        for worker in self.workers.values():
            await worker.says("serving")
        await self._cluster.until_it_answers(self.model, _chat(QUICK))

    def chat(self, each, stream=False, **fields):
        return self._cluster.chat(self.model, _chat(each) | fields, stream=stream, logprobs=True)

    async def answers(self, each=QUICK):
        [choice] = (await self.chat(each)).choices
        tokens = tuple(token.token_id for token in choice.logprobs.content)
        assert tokens == self._rig.expected(each)

    async def held(self):
        """The names of the encoders that hold rows."""
        names = []
        for name, sidecar in self.sidecars.items():
            if name != "prefill" and sidecar.process.poll() is None:
                async with AsyncClient(encoder=sidecar.address) as client:
                    names += [name] * bool(await held_bytes(client))
        return names

    async def until_idle(self):
        async def is_idle():
            return not await self.held()

        await eventually(is_idle)

    async def until_prefill_has(self, requests):
        await until_metric(self._prefill_page, "queue_depth:requests", lambda n: n == requests)

    async def begin(self, call):
        """The call as a task, once prefill is waiting for its rows, and their encoder's name."""
        await self.until_idle()
        await self.until_prefill_has(0)
        task = asyncio.ensure_future(call)
        await self.until_prefill_has(1)
        return task, (await self.held())[0]

    def log(self, sidecar):
        return (self._rig.folder / f"{sidecar}.log").read_text()

    def cards(self):
        """What this model's workers have registered, from Dynamo's file discovery."""
        files = (self._cluster.folder / "discovery/v1/mdc").iterdir()
        entries = [json.loads(file.read_text()) for file in files if file.name[0] != "."]
        return [each for each in entries if each["card_json"]["display_name"] == self.model]

    async def call(self, endpoint, request_id, each, **more):
        """Call a worker as another component would, with what the front end would send."""
        chat = {"messages": [{"role": "user", "content": [{"type": "video"}]}]}
        # The rest of what 0.1.0's template writes, which its generate workers still pass on.
        chat |= dict.fromkeys(("tools", "reasoning_effort", "enable_thinking", "thinking"))
        chat |= {"add_generation_prompt": True, "add_vision_id": False, "documents": None}
        request = {
            "token_ids": list(json.dumps(chat).encode()),
            "multi_modal_data": {"video_url": [{"Url": data_url(each["video"])}]},
            "stop_conditions": {"max_tokens": NUM_TOKENS},
        }
        [card] = [each for each in self.cards() if each["endpoint"] == endpoint]
        client = await self._runtime.endpoint(f"dynamo.{card['component']}.{endpoint}").client()
        await client.wait_for_instances()
        context = Context(request_id)
        replies = await client.generate(request | more, annotated=False, context=context)
        return [reply async for reply in replies]


def _chat(each):
    return ask(video(data_url(each["video"])), max_tokens=NUM_TOKENS)
