"""A receiver rebuilds a Qwen3-VL video prompt without its timestamps, at the real size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

from mmhandoff.client import AsyncClient, Frames
from mmhandoff.core import FrameGroup, Grid, InvalidHandoffError, Span
from tests.support import services, tiny_models
from tests.support.chats import ask, noise
from tests.support.layouts import edit, with_positions
from tests.support.oracle import Oracle, differences
from tests.support.refusals import refused

QUESTION = 'List the events as JSON {"events": [{"start_s", "end_s", "description"}]}.'
SIZE = {"shortest_edge": 4096, "longest_edge": 25_165_824}  # as in Qwen3-VL's own checkpoints
INDICES = np.linspace(0, 239, 40).astype(int)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real-vocabulary")
    return tiny_models.build(folder, vocabulary=tiny_models.qwen_vocabulary)


class Watched:
    """The real engine, and a count of the times that it is touched."""

    def __init__(self, engine):
        self.engine, self.num_calls = engine, 0

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def generate(self, *args):
        self.num_calls += 1
        return self.engine.generate(*args)


@pytest.mark.slow
async def test_the_rebuilt_prompt_is_refused_and_the_encoders_own_is_answered(qwen, folder):
    pixels = noise(0, 40, 90, 160).repeat(8, axis=1).repeat(8, axis=2)  # 1280x720: a 110 MB upload
    frames = Frames(pixels, indices=INDICES, fps=24, total_frames=240, duration=10)
    request = ask({"type": "video", "video": frames}, QUESTION, mm_processor_kwargs={"size": SIZE})
    oracle = Oracle(folder)
    messages = [
        {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}
    ]
    text = oracle.processor.apply_chat_template(messages, add_generation_prompt=True)

    with services.service("encoder", folder, "--device=cpu") as encoder:
        engine = Watched(qwen.new_engine(folder=folder, chunk_tokens=2048))
        async with (
            services.prefill_here(engine) as prefill,
            AsyncClient(encoder=encoder.address, prefill=prefill) as client,
            await client.encode(request) as handoff,
        ):
            [item] = handoff.items
            assert item.grid == Grid(20, 36, 66)
            assert [run.length for run in item.runs] == [594] * 20
            assert [group.timestamp_tokens.length for group in item.groups] == [6] * 20
            assert item.rows.shape[0] == 11_880
            assert (len(handoff.token_ids), handoff.mrope.delta) == (12_069, -11_220)
            assert handoff.model.format.group_start_ids == (151_652,)

            # What the faulty receiver does: expand the one placeholder into one run of pads.
            rebuilt = oracle.processor.tokenizer.encode(
                text.replace("<|video_pad|>", "<|video_pad|>" * 11_880)
            )
            assert len(rebuilt) == 11_911
            assert np.argmax(np.array(rebuilt) != handoff.token_ids[:11_911]) == 3
            faulty = replace(handoff, token_ids=rebuilt)
            with refused("mrope.length_mismatch", "12069", "11911", kind=InvalidHandoffError):
                await client.generate(faulty, request).result()

            # Nor does it help to make every length agree.
            groups = [FrameGroup(each.timestamp, each.rows) for each in item.groups]
            agreeing = replace(
                item, runs=[Span(4, 11_880)], groups=groups, special_token_offsets=()
            )
            faulty = with_positions(
                edit(faulty, "items.0", agreeing), lambda each: each[:, :11_911]
            )
            with refused("timestamps.tokens_missing"):
                await client.generate(faulty, request).result()
            assert engine.num_calls == 0

            answer = await client.generate(handoff, request).result()
            assert engine.num_calls == 1

    inputs = oracle.processor(
        text=text,
        videos=[pixels],
        video_metadata=[VideoMetadata(240, 24, duration=10, frames_indices=INDICES.tolist())],
        do_sample_frames=False,
        size=SIZE,
        return_tensors="pt",
    )
    expected = oracle.generate(inputs, request)
    assert differences(answer, expected) == []

    # The control: unchecked, the rebuilt prompt runs without complaint, and is wrong.
    with torch.inference_mode():
        logits = oracle.model(
            **inputs | {"input_ids": torch.tensor([rebuilt]), "attention_mask": None},
            position_ids=torch.tensor(expected.positions)[:, None, :11_911],
            logits_to_keep=1,
        ).logits
    assert abs(logits[0, 0].log_softmax(-1)[expected.token_ids[0]] - expected.logprobs[0]) > 1e-2
