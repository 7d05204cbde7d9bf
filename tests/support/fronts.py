"""What every HTTP front must do for the official client, on a tiny model with a real template."""

import asyncio
import base64
import io
import json
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import av
import jsonschema
import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

from tests.support import services
from tests.support.chats import ask, image, turn, video
from tests.support.oracle import TOLERANCE

# Every value is from a short list, so that a random model comes to the end.
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zürich", "Oslo"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Today's weather.", "parameters": SCHEMA},
}


def with_data_urls(value):
    """The same request, with each file's content in place of its path."""
    if isinstance(value, list):
        return [with_data_urls(each) for each in value]
    if not isinstance(value, dict):
        return value
    if (url := value.get("url")) and ":" not in url:
        kind = "video/mp4" if url.endswith(".mp4") else "image/png"
        content = base64.b64encode(Path(url).read_bytes()).decode()
        return value | {"url": f"data:{kind};base64,{content}"}
    return {name: with_data_urls(each) for name, each in value.items()}


def as_response(url):
    parts = [{"type": "input_image", "image_url": url, "detail": "auto"}]
    return [{"role": "user", "content": [*parts, {"type": "input_text", "text": "What is this?"}]}]


def as_message(url):
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return [turn("user", {"type": "image", "source": source}, "What is this?")]


def no_blanks(tokenizer):
    """A `logit_bias`. Grammars allow any white space, which a random model writes for ever."""
    ids = range(tokenizer.get_vocab_size())
    return {id: -100 for id in ids if tokenizer.decode([id]).isspace()}


@contextmanager
def failing(status, *words, kind=openai.APIStatusError):
    with pytest.raises(kind) as caught:
        yield caught
    assert caught.value.status_code == status, caught.value
    assert [word for word in words if word not in caught.value.message] == [], caught.value


def long_clip(files, seed):
    """Four pieces, which is the least that two encoders share."""
    return files.clip(seed, 256, 256, count=32, rate=2)


def uuids_alone(modality, uuid):
    """The ways in which vLLM's clients leave out the URL."""
    kind = f"{modality}_url"
    empty = (None, {}, {"url": None}, {"url": ""}, "")
    return [{"type": kind, kind: source, "uuid": uuid} for source in empty]


@dataclass
class Front:
    client: openai.AsyncOpenAI
    model: str
    reports_ids: bool = True  # given `return_token_ids`; otherwise each log-prob has its id

    async def create(self, request, **options):
        body = with_data_urls(request)
        messages = body.pop("messages")
        return await self.client.chat.completions.create(
            model=self.model, messages=messages, extra_body=body, **options
        )

    async def differences(self, request, oracle, like=None):
        """The names of what differs from the greedy answer of one process, to this or to `like`."""
        asked = request | {"temperature": 0}
        if self.reports_ids:
            asked["return_token_ids"] = True
        answer, expected = await self.create(asked, logprobs=True), oracle.answer(like or request)
        [choice] = answer.choices
        tokens = choice.logprobs.content
        token_ids = choice.token_ids if self.reports_ids else [each.token_id for each in tokens]
        agreement = {
            "prompt": not self.reports_ids or answer.prompt_token_ids == expected.prompt,
            "prompt_tokens": answer.usage.prompt_tokens == len(expected.prompt),
            "token_ids": token_ids == expected.token_ids,
            "logprobs": len(tokens) == len(expected.logprobs)
            and np.allclose([each.logprob for each in tokens], expected.logprobs, 0, TOLERANCE),
        }
        return [name for name, agrees in agreement.items() if not agrees]

    async def check_tool_round_trip(self, files, oracle):
        """The model's own call goes back to it as the client gave it, with a result."""
        request = ask(image(files.picture()), "What is the weather here?", tools=[WEATHER])
        forced = {"type": "function", "function": {"name": "weather"}}
        first = await self.create(request | {"max_tokens": 600}, tool_choice=forced, temperature=0)
        message = first.choices[0].message
        assert message.tool_calls, first
        [call] = message.tool_calls
        assert call.function.name == "weather"
        jsonschema.validate(json.loads(call.function.arguments), SCHEMA)

        result = turn("tool", "Snow, as in", image(files.picture(1))) | {"tool_call_id": call.id}
        request["messages"] += [message.model_dump(), result]
        assert await self.differences(request, oracle) == []

    async def check_list_of_frames(self, files, oracle):
        """As vLLM's clients send one, but without loss, so that it equals the file."""
        chosen = [0, 6, 12, 17, 23, 29]
        with av.open(files.clip()) as clip:
            frames = [frame.to_image() for frame in clip.decode(video=0)]
        texts = []
        for index in chosen:
            frames[index].save(file := io.BytesIO(), "PNG")
            texts.append(base64.b64encode(file.getvalue()).decode())
        request = ask(video("data:video/jpeg;base64," + ",".join(texts)))
        with pytest.raises(openai.BadRequestError, match="frame rate is never assumed"):
            await self.create(request)
        times = {"fps": 10, "frames_indices": chosen, "total_num_frames": 30}
        request["media_io_kwargs"] = {"video": times}
        assert await self.differences(request, oracle, like=ask(video(files.clip()))) == []

    async def check_schema(self, files):
        form = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
        request = ask(image(files.picture()), "Where is this?", max_tokens=200)
        [choice] = (await self.create(request, response_format=form, temperature=0)).choices
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)

    async def check_media_is_sent_once(self, files, oracle, meters):
        clip = files.clip(150)
        request = ask(video(clip), "What happens?")
        await meters.reset()
        for _ in range(4):
            assert await self.differences(request, oracle) == []
            request["messages"] += [turn("assistant", "A cat"), turn("user", "And then?")]
        assert await meters.total("file_bytes_total:upload") == clip.stat().st_size

    async def check_uuid(self, part, alone, oracle):
        """Each part in `alone` has the uuid of `part`, which is new, and no media."""
        salt = {"cache_salt": "of the uuids"}

        async def is_unknown(part, **fields):
            words = r"media\.uuid_unknown: send the media again .*messages\[0\]\.content\[1\]"
            for stream in (False, True):
                with pytest.raises(openai.APIError, match=words) as caught:
                    answer = await self.create(ask("What is", part, **fields), stream=stream)
                    await anext(answer)
                assert stream or caught.value.status_code == 400

        await is_unknown(alone[0], **salt)
        like = ask("What is", {name: part[name] for name in part if name != "uuid"})
        for each in (part, *alone):
            assert await self.differences(ask("What is", each, **salt), oracle, like) == [], each
        await is_unknown(alone[0], cache_salt="another")
        await is_unknown(alone[0])

    async def check_uuids_in_a_conversation(self, files, oracle):
        """Each turn brings a picture, and names the earlier ones."""
        sent, meant = [], []
        for seed in range(160, 166):
            part, uuid = image(files.picture(seed)), f"page {seed}"
            request = {"messages": [*sent, turn("user", part | {"uuid": uuid})], "max_tokens": 4}
            meant.append(turn("user", part))
            assert await self.differences(request, oracle, request | {"messages": meant}) == []
            sent += [turn("user", uuids_alone("image", uuid)[0]), turn("assistant", "A cat")]
            meant.append(sent[-1])

    async def check_items_are_shared(self, files, oracle, meters):
        """Homes depend on the ports. All 32 have the same one in one run of 2**31."""
        request = ask(*(image(files.picture(seed)) for seed in range(200, 232)))
        await meters.reset()
        assert await self.differences(request, oracle) == []
        made = await meters.each("items_total:miss")
        assert (sum(made), all(made)) == (32, True)
        assert await meters.total("assists_total:done") in made
        assert await meters.total("assists_total:failed") == 0

    async def check_a_video_is_shared(self, files, oracle, meters):
        request = ask(video(long_clip(files, 151)))
        await meters.reset()
        assert await self.differences(request, oracle) == []
        assert await meters.total("assists_total:done") == 1
        assert await meters.total("assists_total:failed") == 0

    async def disconnect(self, request, moment):
        """Hang up when `moment()` returns, or else at the first chunk of a streamed answer."""
        if moment is None:
            async with await self.create(request, stream=True) as stream:
                await anext(stream)
            return
        call = asyncio.create_task(self.create(request))
        await moment()
        assert call.cancel(), "the answer ended before the caller could leave"
        await asyncio.wait([call])


class EngineServer(Front):
    """An engine's own HTTP server, as a process."""

    def __init__(self, process, address, model, checkpoint, api_key):
        self._no_blanks = no_blanks(Tokenizer.from_file(str(checkpoint / "tokenizer.json")))
        self.process, self.address, self.url = process, address, f"http://{address}"
        client = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0)
        super().__init__(client, model)

    async def until_up(self):
        async def is_up():
            assert self.process.poll() is None, "the server did not start"
            with suppress(OSError):
                return (await asyncio.to_thread(services.get, self.address, "/health"))[0] == 200
            return await asyncio.sleep(0.2, False)

        await services.eventually(is_up, 500)

    async def create(self, request, **options):
        if "response_format" in options or isinstance(options.get("tool_choice"), dict):
            options["logit_bias"] = self._no_blanks
        return await super().create(request, **options)

    async def post(self, path, body):
        return await self.client.post(self.url + path, body=body, cast_to=object)
