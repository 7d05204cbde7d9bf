"""The whole model in one process, by unmodified transformers: what `mmhandoff check` trusts.

Ids, positions, the delta and log-probs come from transformers alone. mmhandoff's own decoding is
used only for a file that transformers reads otherwise, and `notes` then says so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.image_utils import load_image
from transformers.video_utils import read_video_pyav

from mmhandoff.adapters.interface import Options
from mmhandoff.adapters.models import video
from mmhandoff.adapters.models.families import family_of
from mmhandoff.core.errors import InternalError, InvalidRequestError, MMHandoffError
from mmhandoff.core.limits import Limits
from mmhandoff.core.tensor import Array
from mmhandoff.media import decode_image


class Reference:
    """It answers one user turn, of the parts in `content`, after any text that is put before it."""

    def __init__(
        self, folder: Path, dtype: str, device: str, content: Sequence[Options], sampling: Options
    ) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.notes: list[str] = []
        self._content = [
            part if part["type"] == "text" else {"type": part["type"]} for part in content
        ]
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        with _failures("load the model"):
            self._processor = transformers.AutoProcessor.from_pretrained(folder)
            self._model = transformers.AutoModelForImageTextToText.from_pretrained(
                folder, dtype=getattr(torch, dtype), use_safetensors=True
            )
            self._model.to(device).eval()
        self.family: str = self._model.config.model_type
        self._media = self._read(content, sampling)
        self._inputs = lru_cache(1)(self._process)  # they hold every pixel
        self._scores: dict[tuple[str, tuple[int, ...]], tuple[Array, Array]] = {}

    def layout(self, before: str) -> tuple[Array, Array, int]:
        """The ids, the positions as [3, length] or [1, length], and the delta."""
        inputs = self._inputs(before)
        ids = inputs["input_ids"][0].cpu().numpy()
        if not hasattr(self._model.model, "get_rope_index"):
            return ids, np.arange(len(ids))[None], 0
        with _failures("find the positions"):
            given = {name: value for name, value in inputs.items() if "pixel" not in name}
            positions, delta = self._model.model.get_rope_index(**given)
        return ids, positions[:, 0].cpu().numpy().astype(np.int64), int(delta)

    def scores(self, before: str, answer: tuple[int, ...]) -> tuple[Array, Array]:
        """At each step of `answer`, its token's log-prob and the best token's.

        The answer is forced, so that a near tie does not send the two sides different ways.
        """
        if (before, answer) in self._scores:
            return self._scores[before, answer]
        inputs = self._inputs(before)
        length = inputs["input_ids"].shape[1]
        with _failures("run the model"), torch.inference_mode():
            self._model.model.rope_deltas = None  # it keeps the last prompt's
            output = self._model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=len(answer),
                eos_token_id=None,
                prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - length]],
                use_cache=True,
                return_dict_in_generate=True,
                output_logits=True,
            )
            logprobs = torch.cat(output.logits).float().log_softmax(-1).cpu().numpy()
            found = logprobs[np.arange(len(answer)), list(answer)], logprobs.max(axis=1)
        return self._scores.setdefault((before, answer), found)

    def _process(self, before: str) -> Any:
        content = [{"type": "text", "text": before}] * bool(before) + self._content
        with _failures("process the prompt"):
            text = self._processor.apply_chat_template(
                [{"role": "user", "content": content}], add_generation_prompt=True
            )
            inputs = self._processor(text=text, return_tensors="pt", **self._media)
        return inputs.to(self._model.device)

    def _read(self, content: Sequence[Options], sampling: Options) -> dict[str, Any]:
        images = [part["image"] for part in content if part["type"] == "image"]
        videos = [part["video"] for part in content if part["type"] == "video"]
        if images and videos and family_of(self.family).drops_images_beside_video:
            message = "this processor drops images that come with a video; check each alone"
            raise InvalidRequestError("reference.unsupported", message)
        media: dict[str, Any] = {}
        if images:
            media["images"] = [self._image(data, f"image {n}") for n, data in enumerate(images)]
        if videos:
            read = [self._video(data, sampling, f"video {n}") for n, data in enumerate(videos)]
            media["videos"], media["video_metadata"] = map(list, zip(*read, strict=True))
            media |= {"do_sample_frames": False, "input_data_format": "channels_last"}
        return media

    def _image(self, data: bytes, name: str) -> Image.Image:
        ours = decode_image(data, Limits())
        theirs: Image.Image | None = _if_it_can(lambda: load_image(Image.open(BytesIO(data))))
        if theirs is not None and np.array_equal(np.asarray(theirs), ours):
            return theirs
        self._note(name, "cannot read" if theirs is None else "gets other pixels from")
        return Image.fromarray(ours)

    def _video(self, data: bytes, sampling: Options, name: str) -> tuple[Array, Any]:
        sampler, family = self._processor.video_processor, family_of(self.family)
        ours = video.sample(data, sampling, sampler, family, Limits())

        def every_frame(metadata: Any) -> Array:
            return np.arange(metadata.total_num_frames)

        samples = sampling or sampler.do_sample_frames or family.samples_by_default
        choose = partial(sampler.sample_frames, **sampling) if samples else every_frame
        theirs = _if_it_can(
            lambda: read_video_pyav(BytesIO(data), lambda metadata: choose(metadata).tolist())
        )
        if theirs is None:
            self._note(name, "cannot read")
        elif not np.array_equal(theirs[0], ours.frames):
            self._note(name, "gets other frames from")
        elif tuple(index / theirs[1].fps for index in theirs[1].frames_indices) != ours.times:
            self._note(name, "gets other frame times from")
        else:
            return theirs[0], theirs[1]
        return ours.frames, video.metadata(ours)

    def _note(self, name: str, how: str) -> None:
        self.notes.append(
            f"transformers {how} {name}, so the reference was given mmhandoff's reading of it"
        )


def _if_it_can(read: Callable[[], Any]) -> Any:
    try:
        return read()
    except Exception:  # its readers fail in many ways, as on a container with no frame count
        return None


@contextmanager
def _failures(what: str) -> Iterator[None]:
    try:
        yield
    except MMHandoffError:
        raise
    except Exception as error:
        message = f"transformers could not {what}: {error!r:.300}"
        raise InternalError("reference.failed", message) from None
