"""Every listed model type, through both services, against unmodified transformers."""

import re
from contextlib import contextmanager
from math import prod

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from mmhandoff.adapters.family import Family
from mmhandoff.adapters.models.families import FAMILIES, family_of
from mmhandoff.adapters.models.unserved import UNSERVED
from mmhandoff.adapters.models.weight_files import stored_tensors
from mmhandoff.adapters.transformers.prefix_cache import PrefixCache
from mmhandoff.adapters.transformers.stand_ins import find_language_model
from mmhandoff.core import MMHandoffError
from tests.models import table
from tests.support.chats import ask, audio, image, turn, video
from tests.support.checkpoints import RECIPES
from tests.support.oracle import differences
from tests.support.services import here

QUICK = ("gemma4", "glm4v", "internvl", "llava_onevision", "qwen2_audio")  # in `make test`
TYPES = [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in FAMILIES]
CHUNK_TOKENS = (1, 7, 64, 4096)


def items(files, modality, seed=0):
    """Two of different shapes. transformers stacks videos, so those have as many frames."""
    if modality == "image":
        return image(files.picture(seed, 192, 96)), image(files.picture(seed + 1, 32, 96))
    if modality == "audio":
        return audio(files.sound(seed, 1.3)), audio(files.sound(seed + 1, 0.6))
    sizes = enumerate([(96, 64), (64, 64)], seed)
    return tuple(video(files.clip(number, *size, count=8, rate=4)) for number, size in sizes)


def chat(first, second):
    return ask("Compare:", first, " and ", second, "them")


def others(files, modalities):
    """Text alone, one item in a later turn, and an item of each kind."""
    lone = [items(files, modality)[0] for modality in modalities]
    earlier = [turn("user", "What is this?"), turn("assistant", "A video")]
    yield ask("What is in this?")
    yield {"messages": [*earlier, turn("user", lone[0], "And this?")], "max_tokens": 4}
    if len(lone) > 1:
        yield ask(*lone, "Compare them")


@contextmanager
def side_inputs(model):
    """The names of what the text stack is given beside rows, positions and masks.

    One that only the last layer reads moves no log-prob, but would in a deeper model.
    """
    names = set()

    def note(_, __, given):
        names.update(name for name, each in given.items() if isinstance(each, torch.Tensor | list))
        names.difference_update(["attention_mask", "position_ids"])

    with getattr(*find_language_model(model)).register_forward_pre_hook(note, with_kwargs=True):
        yield names


async def require_parity(model, files):
    modalities = model.encoder.model.format.pad_ids
    engine = model.new_engine(prefix_cache_bytes=1 << 30)
    async with here(model.encoder, engine) as client:

        async def agrees(request, expected, chunk_tokens=16):
            engine.chunk_tokens = chunk_tokens
            answer = await client.chat(request).result()
            assert differences(answer, expected) == [], f"in chunks of {chunk_tokens}"
            return answer

        for request in others(files, modalities):
            await agrees(request, model.oracle.answer(request))
        for modality in modalities:
            request = chat(*items(files, modality))
            with side_inputs(model.oracle.model) as theirs:
                expected = model.oracle.answer(request)
            for chunk_tokens in CHUNK_TOKENS:
                engine._prefixes = PrefixCache(1 << 30)
                with side_inputs(engine._language._model) as ours:
                    answer = await agrees(request, expected, chunk_tokens)
                assert ours == theirs

            # With room for the prompt only as far as the middle of its last run.
            run = answer.handoff.items[-1].runs[-1]
            room = run.offset + run.length // 2
            token_bytes = engine._prefixes.num_bytes // len(expected.prompt)
            engine._prefixes = PrefixCache(room * token_bytes)
            hits = [(await agrees(request, expected)).usage.cached_tokens for _ in range(2)]
            legal = run.offset if modality in engine.model.format.uncuttable else room
            assert hits == [0, legal * engine.prefix_reuse]

            wrong = await client.chat(chat(*items(files, modality, seed=2))).result()
            assert "logprobs" in differences(wrong, expected), "the comparison must be able to fail"
    return engine


@pytest.mark.parametrize("model_type", TYPES)
async def test_a_listed_type_matches_transformers_and_its_row_in_the_docs(tiny, files, model_type):
    model = tiny(model_type)
    engine = await require_parity(model, files)
    assert tuple(engine.model.format.pad_ids) == FAMILIES[model_type].modalities
    assert table.rows()[model_type] == table.row_of(model, engine)

    # The digest covers what the encoder runs, and no more.
    pattern, stored = family_of(model_type).vision_weights, stored_tensors(model.folder)
    digested = sum(prod(each.shape) for each in stored if re.fullmatch(pattern, each.name))
    assert digested == sum(map(torch.numel, model.encoder._model.state_dict().values()))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(UNSERVED.keys() & RECIPES))
async def test_a_refused_type_would_be_wrong(tiny, files, model_type, monkeypatch):
    monkeypatch.setitem(FAMILIES, model_type, Family())
    with pytest.raises((AssertionError, MMHandoffError, ValueError)):
        await require_parity(tiny(model_type), files)


def test_every_type_in_transformers_is_listed_or_refused_or_named_as_untried():
    assert table.rows().keys() == FAMILIES.keys()
    assert table.names_under("Types that are refused") == UNSERVED.keys()
    untried = table.names_under("Types that are untried")
    known = [*FAMILIES, *UNSERVED, *untried]
    assert sorted(known) == sorted(MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES)
    assert RECIPES.keys().isdisjoint(untried)
