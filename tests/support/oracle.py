"""Unmodified transformers in one process. It shares no code with mmhandoff."""

import copy
import json
import wave
from dataclasses import dataclass

import numpy as np
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import load_video

TOLERANCE = 1e-4


@dataclass
class Expected:
    prompt: list
    positions: list | None
    delta: int | None
    token_ids: list
    logprobs: list
    text: str


def differences(answer, expected):
    """The names of what differs. Parity tests and their negative controls both use this."""
    mrope = answer.handoff.mrope
    same_length = len(answer.logprobs) == len(expected.logprobs)
    agreement = {
        "prompt": list(answer.handoff.token_ids) == expected.prompt,
        "positions": (mrope and mrope.positions.array().tolist()) == expected.positions,
        "delta": (mrope and mrope.delta) == expected.delta,
        "token_ids": list(answer.token_ids) == expected.token_ids,
        "logprobs": same_length and np.allclose(answer.logprobs, expected.logprobs, 0, TOLERANCE),
        "text": answer.text == expected.text,
    }
    return [name for name, agrees in agreement.items() if not agrees]


class Oracle:
    def __init__(self, folder, dtype=torch.float32):
        self.processor = hf.AutoProcessor.from_pretrained(folder)
        self.model = hf.AutoModelForMultimodalLM.from_pretrained(folder, dtype=dtype).eval()
        # A request's answer takes the checkpoint's end tokens, and none of its sampling defaults.
        stated = self.model.generation_config.eos_token_id
        self.end = self.processor.tokenizer.eos_token_id
        self.ends = list(dict.fromkeys([self.end, *np.ravel(stated).tolist()]))
        self.model.generation_config = hf.GenerationConfig(eos_token_id=self.ends)

    def inputs(self, request):
        messages, images, videos, sounds = self._split(request)
        options = dict(request.get("mm_processor_kwargs", {}))
        if videos:
            if "num_frames" in options and "smolvlm" not in self.model.config.model_type:
                options.setdefault("fps", None)
            if options or "smolvlm" in self.model.config.model_type:
                options["do_sample_frames"] = True
            options["videos"], options["video_metadata"] = map(list, zip(*videos, strict=True))
        continues = request.get("continue_final_message", False)
        text = self.processor.apply_chat_template(
            messages,
            tools=request.get("tools"),
            add_generation_prompt=request.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            **request.get("chat_template_kwargs", {}),
        )
        # As `apply_chat_template` calls it.
        options |= ({"images": [images]} if images else {}) | ({"audio": sounds} if sounds else {})
        if (start := self.processor.tokenizer.bos_token) and text.startswith(start):
            options["add_special_tokens"] = False
        inputs = self.processor(text=text, return_tensors="pt", **options)
        inputs.pop("video_metadata", None)
        return inputs.to(self.model.dtype)

    def answer(self, request):
        if request.get("video_pruning_rate"):
            return self._pruned_answer(request)
        inputs = self.inputs(request)
        kinds = {kind for kind in ("image", "video") if f"'{kind}_url'" in str(request["messages"])}
        is_glm = self.model.config.model_type.startswith("glm")
        if len(kinds) == 2 and is_glm and hasattr(self.model.model, "get_rope_index"):
            _as_images(inputs)
        if len(kinds) == 2 and self.model.config.model_type == "smolvlm":
            return self.smolvlm_mix(request)
        return self.generate(inputs, request)

    @torch.inference_mode()
    def generate(self, inputs, request):
        sampling = {"do_sample": False}
        if request.get("temperature"):
            torch.manual_seed(request["seed"])
            sampling = {"do_sample": True, "temperature": request["temperature"]}
            sampling |= {"top_k": request.get("top_k", 0), "top_p": request.get("top_p", 1.0)}
        positions, delta = self._rope(inputs)
        self.model.base_model.rope_deltas = None
        output = self.model.generate(
            **inputs,
            **sampling,
            max_new_tokens=request["max_tokens"],
            use_cache=True,
            return_dict_in_generate=True,
            output_logits=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        tokens = output.sequences[0, len(prompt) :].tolist()
        return self._expected(prompt, positions, delta, tokens, [step[0] for step in output.logits])

    def smolvlm_mix(self, request):
        """Its processor keeps only a video's pixels, so each item's are made apart, and joined."""
        pixels = [
            self.inputs({**request, "messages": [{"role": "user", "content": [part]}]})
            for message in request["messages"]
            for part in message["content"]
            if part["type"] != "text"
        ]
        pixel_values = torch.cat([each["pixel_values"] for each in pixels], dim=1)
        inputs = {"input_ids": self.inputs(request)["input_ids"], "pixel_values": pixel_values}
        return self.generate(inputs, request)

    def _rope(self, inputs):
        if not hasattr(self.model.base_model, "get_rope_index"):
            return None, None
        given = {name: value for name, value in inputs.items() if "pixel" not in name}
        positions, delta = self.model.model.get_rope_index(**given)
        return positions[:, 0], int(delta)

    @torch.inference_mode()
    def _pruned_answer(self, request):
        """Record what reaches the text stack unpruned, drop columns, and decode with no cache."""
        inputs, stack, seen = self.inputs(request), self.model.model.language_model, {}
        hook = stack.register_forward_pre_hook(lambda _, __, kw: seen.update(kw), with_kwargs=True)
        self.model(**inputs)
        hook.remove()
        ids, embeddings = inputs["input_ids"][0], seen["inputs_embeds"][0]
        levels = [torch.zeros_like(embeddings) for _ in seen.get("deepstack_visual_embeds") or ()]
        is_media = inputs["mm_token_type_ids"][0] > 0
        for dense, rows in zip(levels, seen.get("deepstack_visual_embeds") or (), strict=True):
            dense[is_media] = rows

        keep = torch.ones_like(is_media)
        pads, grids = (
            (ids == self.model.config.video_token_id).nonzero()[:, 0],
            inputs["video_grid_thw"],
        )
        for own, grid in zip(pads.split((grids.prod(1) // 4).tolist()), grids, strict=True):
            rows = torch.cat([embeddings, *levels], dim=1)[own]
            keep[own] = evs(rows, int(grid[0]), request["video_pruning_rate"])

        positions = self._rope(inputs)[0][:, keep]
        delta = int(positions.max()) + 1 - int(keep.sum())
        tokens, logits = [], []
        while len(tokens) < request["max_tokens"] and set(tokens).isdisjoint(self.ends):
            new = torch.tensor(tokens, dtype=torch.long)
            after = (torch.arange(len(new)) + int(positions.max()) + 1).expand(3, -1)
            deepstack = {
                "visual_pos_masks": torch.cat([is_media[keep], new < 0])[None],
                "deepstack_visual_embeds": [dense[keep & is_media] for dense in levels],
            }
            hidden = stack(
                inputs_embeds=torch.cat([embeddings[keep], stack.embed_tokens(new)])[None],
                position_ids=torch.cat([positions, after], dim=1)[:, None],
                use_cache=False,
                **deepstack if levels else {},
            ).last_hidden_state
            logits.append(self.model.lm_head(hidden[0, -1]))
            tokens.append(int(logits[-1].argmax()))
        return self._expected(ids[keep].tolist(), positions, delta, tokens, logits)

    def _expected(self, prompt, positions, delta, tokens, logits):
        logprobs = [
            float(step.float().log_softmax(-1)[token])
            for step, token in zip(logits, tokens, strict=True)
        ]
        text = self.processor.tokenizer.decode(tokens, skip_special_tokens=True)
        positions = None if positions is None else positions.tolist()
        return Expected(prompt, positions, delta, tokens, logprobs, text)

    @staticmethod
    def _split(request):
        messages, images, videos, sounds = [], [], [], []
        for message in request["messages"]:
            message = copy.deepcopy(message)
            for call in message.get("tool_calls") or ():  # templates take objects
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
            content = message.get("content")
            if not isinstance(content, list):
                messages.append(message | {"content": content or ""})
                continue
            kept = []
            for part in content:
                if part["type"] == "image_url":
                    images.append(Image.open(part["image_url"]["url"]).convert("RGB"))
                elif part["type"] == "video_url":
                    videos.append(load_video(part["video_url"]["url"], backend="pyav"))
                elif part["type"] == "audio_url":
                    with wave.open(part["audio_url"]["url"]) as file:
                        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
                    sounds.append(samples.astype(np.float32) / 32768)
                kept.append(part if part["type"] == "text" else {"type": part["type"][:5]})
            messages.append(message | {"content": kept})
        return messages, images, videos, sounds


def _as_images(inputs):
    """GLM's forward pass cannot take both kinds, but to it a frame group is an image anyway.

    The images must come before the videos.
    """
    grids = inputs.pop("video_grid_thw").tolist()
    frames = torch.tensor([[1, h, w] for t, h, w in grids for _ in range(t)])
    inputs["image_grid_thw"] = torch.cat([inputs["image_grid_thw"], frames])
    inputs["pixel_values"] = torch.cat([inputs["pixel_values"], inputs.pop("pixel_values_videos")])
    inputs["mm_token_type_ids"] = inputs["mm_token_type_ids"].clamp(max=1)


def evs(rows, num_groups, rate):
    groups = rows.view(num_groups, -1, rows.shape[1])
    cells = groups.shape[1]
    change = (1 - torch.cosine_similarity(groups[1:], groups[:-1], dim=-1)).flatten().tolist()
    num_more = max(cells, int(cells * num_groups * (1 - rate))) - cells
    chosen = sorted(range(len(change)), key=lambda index: (-change[index], index))[:num_more]
    return torch.tensor([True] * cells + [index in chosen for index in range(len(change))])
