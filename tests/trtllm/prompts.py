"""Inputs in the engine's own form, and what transformers makes of the same."""

import numpy as np
import pytest
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests.support.chats import noise
from tests.support.oracle import TOLERANCE
from tests.trtllm.stand_in.values import SamplingParams, VideoData

INDICES = [0, 30, 270, 300]
TRANSCEIVER = {"cache_transceiver_config": {"backend": "DEFAULT"}}
both_flavours = pytest.mark.parametrize("flavour", ["affected", "fixed"])
every_flavour = pytest.mark.parametrize("flavour", ["affected", "fixed", "later"])


def greedy(max_tokens=4):
    return SamplingParams(temperature=0, top_k=1, max_tokens=max_tokens, logprobs=0)


def clip(seed=0, indices=INDICES, height=64, width=96):
    frames = [Image.fromarray(frame) for frame in noise(seed, len(indices), height, width)]
    return VideoData(frames, {"fps": 30, "frames_indices": list(indices), "duration": 10.1})


def picture(seed=0, height=64, width=96):
    return Image.fromarray(noise(seed, height, width))


def prompt(model, **media):
    content = [{"type": modality} for modality, items in media.items() for _ in items]
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What is this?"}]}]
    return {
        "prompt": model.oracle.processor.apply_chat_template(messages, add_generation_prompt=True),
        "multi_modal_data": media,
        "mm_processor_kwargs": {"do_sample_frames": False} if "video" in media else {},
    }


def expected(model, inputs, max_tokens=4):
    media, options = inputs["multi_modal_data"], dict(inputs["mm_processor_kwargs"])
    if videos := media.get("video"):
        options["videos"] = [np.stack(each.frames) for each in videos]
        options["video_metadata"] = [VideoMetadata(303, **each.metadata) for each in videos]
    processed = model.oracle.processor(
        text=inputs["prompt"], images=media.get("image"), return_tensors="pt", **options
    )
    return model.oracle.generate(processed, {"max_tokens": max_tokens})


def logprobs(output):
    return [each.logprob for step in output.outputs[0].logprobs for each in step.values()]


def differences(output, wanted):
    """The names of what differs, for an engine's `RequestOutput`."""
    agreement = {
        "prompt": output.prompt_token_ids == wanted.prompt,
        "token_ids": output.outputs[0].token_ids == wanted.token_ids,
        "logprobs": logprobs(output) == pytest.approx(wanted.logprobs, abs=TOLERANCE),
    }
    return [name for name, agrees in agreement.items() if not agrees]
