"""Audio parts in several formats, and an oracle for them."""

import base64
from dataclasses import dataclass

from mmhandoff.core import Limits
from mmhandoff.media import decode_audio
from tests.support.oracle import Oracle

RECORDINGS = [
    ("wav", 8000, 6),
    ("mp3", 44100, 2),
    ("flac", 22050, 1),
    ("vorbis", 32000, 2),
    ("opus", 48000, 1),
    ("m4a", 44100, 2),
]


def input_audio(data):
    inner = {"data": base64.b64encode(data).decode(), "format": "wav"}
    return {"type": "input_audio", "input_audio": inner}


@dataclass
class Listener:
    """An oracle for `input_audio` parts. It is given our samples, which tests/media checks."""

    oracle: Oracle

    def answer(self, request):
        [message], processor = request["messages"], self.oracle.processor
        parts = message["content"]
        files = [base64.b64decode(p["input_audio"]["data"]) for p in parts if "input_audio" in p]
        content = [{"type": "audio"} if "input_audio" in part else part for part in parts]
        text = processor.apply_chat_template(
            [message | {"content": content}], add_generation_prompt=True
        )
        samples = [decode_audio(file, 16000, Limits()) for file in files]
        inputs = processor(text=text, audio=samples, sampling_rate=16000, return_tensors="pt")
        return self.oracle.generate(inputs, request)
