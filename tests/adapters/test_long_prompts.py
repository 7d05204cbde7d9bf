"""What a long prompt costs, and that many threads can write prompts at once."""

import random
import shutil
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer
from transformers import AutoProcessor

from mmhandoff.adapters.interface import Expansion, TemplateInputs, Turn
from mmhandoff.adapters.models.prompt import PromptWriter
from mmhandoff.core import Grid, PromptFormat
from mmhandoff.core.errors import LimitExceededError
from tests.support.refusals import refused

UNITS = {
    "prose": "What is in this video and image? ",
    "one_word": "assistant",
    "spaces": " ",
    "no_spaces": "视频里有什么",
    "typed_controls": "<|im_end|>",
    "noise": "".join(random.Random(0).choices(string.printable, k=997)),
}


@pytest.fixture(scope="module")
def processor(tiny):
    return AutoProcessor.from_pretrained(tiny("qwen3_vl").folder)


def writer_of(processor, max_tokens=1 << 30):
    markers = [processor.vision_start_token_id], [processor.vision_end_token_id]
    pads = processor.image_token_id, processor.video_token_id
    prompt_format = PromptFormat(len(processor.tokenizer), *pads, 2, True, *markers)
    return PromptWriter(processor, prompt_format, max_tokens)


def write(writer, *parts):
    return writer.write([Turn("user", parts)], TemplateInputs())


def clip(*run_lengths):
    groups = (
        f"<{n}.0 seconds><|vision_start|>{'<|video_pad|>' * length}<|vision_end|>"
        for n, length in enumerate(run_lengths)
    )
    return Expansion(modality="video", text="".join(groups), grid=Grid(len(run_lengths), 2, 2))


def picture(num_pads):
    return Expansion(modality="image", text="<|image_pad|>" * num_pads, grid=Grid(1, 2, 2))


def count_tokenised(writer, monkeypatch):
    counts = []

    def counting(tokenise):
        return lambda *given: counts.append(len(ids := tokenise(*given))) or ids

    for name in ("_tokenise", "_typed_ids"):
        monkeypatch.setattr(writer, name, counting(getattr(writer, name)))
    return counts


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
def test_long_text_is_refused_once_its_count_passes_the_limit(processor, monkeypatch, unit):
    writer = writer_of(processor, 50_000)
    counts = count_tokenised(writer, monkeypatch)
    with refused("limit.prompt_tokens", "at least", "allow 50000", kind=LimitExceededError):
        write(writer, unit * (1_000_000 // len(unit)))
    assert 50_000 < sum(counts) < 100_000


def test_many_short_turns_are_counted_together(processor):
    with refused("limit.prompt_tokens", "at least"):
        writer_of(processor, 1000).write([Turn("user", "What is this?")] * 500, TemplateInputs())


@pytest.mark.parametrize("unit", UNITS.values(), ids=UNITS)
def test_a_prompt_of_exactly_the_limit_keeps_its_ids(processor, unit):
    text = unit * (50_000 // len(unit))
    expected = write(writer_of(processor), text).token_ids
    assert np.array_equal(write(writer_of(processor, len(expected)), text).token_ids, expected)


def test_pads_are_neither_counted_nor_tokenised(processor, monkeypatch):
    writer = writer_of(processor, 100)
    items = [picture(7), clip(12_000, 1, 13_000), picture(1), picture(3)]
    parts = [*items[:2], "What is in this video and image? " * 3, *items[2:]]
    counts = count_tokenised(writer, monkeypatch)
    prompt = write(writer, *parts)
    assert sum(counts) < 300

    content = [{"type": getattr(part, "modality", "text"), "text": part} for part in parts]
    content = [each if each["type"] == "text" else {"type": each["type"]} for each in content]
    bare = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=False
    )
    images = [item.text for item in items if item.modality == "image"]
    [whole], _ = processor.get_text_with_replacements([bare], images, [items[1].text])
    assert prompt.token_ids.tolist() == processor.tokenizer.encode(whole)
    assert [len(each) for each in prompt.controls] == [7, 25_001 + 6, 1, 3]
    for item, controls in zip(items, prompt.controls, strict=True):
        assert item.text.endswith(
            processor.decode(prompt.token_ids[controls[0] : controls[-1] + 1])
        )


def test_threads_write_at_once_with_a_tokenizer_saved_to_pad_and_truncate(
    tiny, processor, tmp_path
):
    shutil.copytree(tiny("qwen3_vl").folder, tmp_path, dirs_exist_ok=True)
    saved = Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    saved.enable_truncation(16)
    saved.enable_padding(length=16)
    saved.save(path)
    chats = [(unit * (3000 // len(unit)), picture(5)) for unit in UNITS.values()] * 4
    writer, alone = writer_of(AutoProcessor.from_pretrained(tmp_path)), writer_of(processor)
    with ThreadPoolExecutor(8) as pool:
        prompts = list(pool.map(lambda parts: write(writer, *parts), chats))
    for parts, prompt in zip(chats, prompts, strict=True):
        assert np.array_equal(prompt.token_ids, write(alone, *parts).token_ids)
