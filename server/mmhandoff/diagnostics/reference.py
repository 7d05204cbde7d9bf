"""The whole model in one process, by unmodified transformers: what `mmhandoff check` trusts.

Ids, positions, the delta and log-probs come from transformers alone. mmhandoff's own decoding is
used only for a file that transformers reads otherwise, and `notes` then says so.
"""

from __future__ import annotations

import base64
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
from transformers.audio_utils import load_audio
from transformers.image_utils import load_image
from transformers.video_utils import read_video_pyav

from mmhandoff.adapters.interface import Options
from mmhandoff.adapters.models import video
from mmhandoff.adapters.models.families import MODALITIES, family_of
from mmhandoff.adapters.models.template import placeholder_part
from mmhandoff.core.errors import InternalError, InvalidRequestError, MMHandoffError
from mmhandoff.core.limits import Limits
from mmhandoff.core.tensor import Array
from mmhandoff.diagnostics.filler import Filler
from mmhandoff.media import decode_audio, decode_image

Scores = tuple[Array, Array]  # at each step of an answer, its token's log-prob and the best token's

_KINDS = ("images", "videos", "audio")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Reference:
    def __init__(self, folder: Path, dtype: str, device: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        with _failures("load the model"):
            self.processor = transformers.AutoProcessor.from_pretrained(
                folder, trust_remote_code=False
            )
            self.model = transformers.AutoModelForMultimodalLM.from_pretrained(
                folder, dtype=getattr(torch, dtype), use_safetensors=True, trust_remote_code=False
            )
            self.model.to(device).eval()
        self.model.generation_config = transformers.GenerationConfig()  # no beams, no banned tokens
        self.model_type: str = self.model.config.model_type
        self.notes: list[str] = []

    def ask(self, content: Sequence[Options], sampling: Options) -> Question:
        return Question(self, content, sampling)


class Question:
    """One user turn, of the parts in `content`, after any filler that is put before it."""

    def __init__(self, reference: Reference, content: Sequence[Options], sampling: Options) -> None:
        self._model, self._processor = reference.model, reference.processor
        self._family = family_of(reference.model_type, [reference.model_type])
        self._notes = reference.notes
        self._content = [
            part if part["type"] == "text" else placeholder_part(part["type"]) for part in content
        ]
        self._media = self._read(content, sampling)
        self._inputs = lru_cache(1)(self._process)  # only one, since inputs hold every pixel
        self._scores: dict[object, Scores] = {}
        self._has_mrope = hasattr(self._model.base_model, "get_rope_index")

    def layout(self, filler: Filler) -> tuple[Array, Array, int]:
        """The ids, the positions as [3, length] or [1, length], and the delta."""
        inputs = self._inputs(filler)
        ids = inputs["input_ids"][0].cpu().numpy()
        if not self._has_mrope:
            return ids, np.arange(len(ids))[None], 0
        with self._failures("find the positions"):
            given = {name: value for name, value in inputs.items() if "pixel" not in name}
            positions, delta = self._model.base_model.get_rope_index(**given)
        return ids, positions[:, 0].cpu().numpy().astype(np.int64), int(delta)

    def scores(self, filler: Filler, answer: tuple[int, ...], stop: int | None = None) -> Scores:
        """`stop` ends the prompt early."""
        if (key := (filler, answer, stop)) not in self._scores:
            inputs = self._inputs(filler)
            along = inputs["input_ids"].shape
            shortened = {
                name: value[:, :stop]
                for name, value in inputs.items()
                if name in ("input_ids", "attention_mask", *_TOKEN_TYPES) and value.shape == along
            }
            self._scores[key] = self._force({**inputs, **shortened}, answer)
        return self._scores[key]

    def scores_if_causal(
        self, filler: Filler, answer: tuple[int, ...], tokens: slice
    ) -> Scores | None:
        """The scores if `tokens` attended only backwards, found by not marking them as media.

        None if the model has no such marks, or needs them for something else.
        """
        inputs = self._inputs(filler)
        unmarked = {name: inputs[name].clone() for name in _TOKEN_TYPES if name in inputs}
        if self._has_mrope or not unmarked:
            return None
        for types in unmarked.values():
            types[:, tokens] = 0
        scores: Scores | None = _if_it_can(lambda: self._force({**inputs, **unmarked}, answer))
        return scores

    def _force(self, inputs: dict[str, Any], answer: tuple[int, ...]) -> Scores:
        """The answer is forced, so that a near tie does not send the two sides different ways."""
        length = inputs["input_ids"].shape[1]
        with self._failures("run the model"), torch.inference_mode():
            self._model.base_model.rope_deltas = None  # it keeps the last prompt's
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
            return logprobs[np.arange(len(answer)), list(answer)], logprobs.max(axis=1)

    def _process(self, filler: Filler) -> Any:
        with self._failures("process the prompt"):
            text = self._processor.apply_chat_template(
                filler.messages(self._content), add_generation_prompt=True, tokenize=False
            )
            # As `apply_chat_template` does when it tokenises.
            start = self._processor.tokenizer.bos_token
            begun = {"add_special_tokens": False} if start and text.startswith(start) else {}
            inputs = self._processor(text=text, return_tensors="pt", **self._media, **begun)
            inputs.pop("video_metadata", None)
            return inputs.to(self._model.device, dtype=self._model.dtype)

    @contextmanager
    def _failures(self, what: str) -> Iterator[None]:
        try:
            with _failures(what):
                yield
        except InternalError as error:
            if len(kinds := [kind for kind in _KINDS if kind in self._media]) < 2:
                raise
            message = (
                f"transformers failed on a prompt with {' and '.join(kinds)} together, which it "
                f"cannot take for some models; check each kind alone ({error.message})"
            )
            raise InvalidRequestError("reference.unsupported", message) from None

    def _read(self, content: Sequence[Options], sampling: Options) -> dict[str, Any]:
        images, videos, sounds = (
            [part[kind] for part in content if part["type"] == kind] for kind in MODALITIES
        )
        if images and videos and self._family.drops_images_beside_video:
            message = (
                "this model's processor in transformers drops images that come with a video; "
                "check each kind alone"
            )
            raise InvalidRequestError("reference.unsupported", message)
        media: dict[str, Any] = {}
        if images:  # nested, or some processors take each for a prompt of its own
            media["images"] = [[self._image(data, f"image {n}") for n, data in enumerate(images)]]
        if videos:
            read = [self._video(data, sampling, f"video {n}") for n, data in enumerate(videos)]
            media["videos"], media["video_metadata"] = map(list, zip(*read, strict=True))
            media |= {"do_sample_frames": False, "input_data_format": "channels_last"}
        if sounds:
            rate = media["sampling_rate"] = self._processor._audio_processor.sampling_rate
            media["audio"] = [
                self._audio(each, rate, f"audio {n}") for n, each in enumerate(sounds)
            ]
        return media

    def _audio(self, data: bytes, rate: int, name: str) -> Array:
        ours = decode_audio(data, rate, Limits())
        theirs = _if_it_can(lambda: load_audio(base64.b64encode(data).decode(), rate))
        if theirs is None or not np.array_equal(theirs, ours):
            self._note(name, "cannot read" if theirs is None else "gets other samples from")
        return ours

    def _image(self, data: bytes, name: str) -> Image.Image:
        ours = decode_image(data, Limits())
        theirs: Image.Image | None = _if_it_can(lambda: load_image(Image.open(BytesIO(data))))
        if theirs is not None and np.array_equal(np.asarray(theirs), ours):
            return theirs
        self._note(name, "cannot read" if theirs is None else "gets other pixels from")
        return Image.fromarray(ours)

    def _video(self, data: bytes, sampling: Options, name: str) -> tuple[Array, Any]:
        sampler, family = self._processor.video_processor, self._family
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
        self._notes.append(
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
