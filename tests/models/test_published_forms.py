"""What published checkpoints have, and the recipes lack."""

import json
import shutil

import pytest
import transformers as hf

from mmhandoff.adapters.interface import Media
from tests.support.chats import ask, image
from tests.support.oracle import Oracle, differences
from tests.support.refusals import refused
from tests.support.services import here
from tests.support.tiny_models import read_json, write_json


@pytest.fixture
def llava(tiny, tmp_path):
    return shutil.copytree(tiny("llava").folder, tmp_path / "llava")


def edit_config(folder, change):
    change(config := read_json(folder / "config.json"))
    write_json(folder / "config.json", config)


@pytest.mark.parametrize("text", ["is a b", "is a <", "<s>"])
async def test_a_llama_tokenizer_puts_a_space_only_before_the_first_word(tiny, files, llava, text):
    characters = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127))]
    tokenizer = hf.LlamaTokenizer(
        {each: number for number, each in enumerate(characters)},
        [],
        add_bos_token=True,
        extra_special_tokens={"image_token": "<image>"},
    )
    tokenizer.save_pretrained(llava)
    write_json(llava / "generation_config.json", {"eos_token_id": tokenizer.eos_token_id})
    parts = "{% for p in messages[0].content %}{{ p.text or '<image>' }}{% endfor %}"
    (llava / "chat_template.jinja").write_text(f"USER: {parts} ASSISTANT:")
    edit_config(llava, lambda config: config.update(image_token_index=tokenizer.image_token_id))
    model, request = tiny("llava"), ask(image(files.picture()), text)
    async with here(model.new_encoder(folder=llava), model.new_engine(folder=llava)) as client:
        answer = await client.chat(request).result()
    spelt = "".join(tokenizer.convert_ids_to_tokens(answer.handoff.token_ids))
    pads = "<image>" * answer.handoff.items[0].num_pads
    assert spelt == f"<s> USER: {pads}{text} ASSISTANT:".replace(" ", "▁")
    if text != "<s>":  # which transformers would take for the control token
        assert differences(answer, Oracle(llava).answer(request)) == []


def test_a_checkpoint_with_no_tokenizer_file_is_told_so(tiny, llava):
    (llava / "tokenizer.json").unlink()
    with refused("model.unloadable", "no tokenizer.json"):
        tiny("llava").new_engine(folder=llava)


def test_a_checkpoints_own_code_is_not_offered_to_be_run(tiny, llava, capsys):
    own = {"model_type": "internvl_chat", "auto_map": {"AutoConfig": "own.Config"}}
    (llava / "config.json").write_text(json.dumps(own))
    with refused("model.unloadable", "custom code"):
        tiny("llava").new_engine(folder=llava, allowed_types=("internvl_chat",))
    assert "[y/N]" not in capsys.readouterr().out


def test_positions_that_depend_on_a_chunks_length_are_refused(tiny, llava):
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 128.0}
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 64} | factors
    edit_config(llava, lambda config: config["text_config"]["rope_parameters"].update(rope))
    with refused("model.unsupported", "longrope"):
        tiny("llava").new_engine(folder=llava)


@pytest.mark.parametrize(
    ("model_type", "size", "phrase"),
    [("llava", (4000, 1), "4000 times"), ("mistral3", (28, 28), "too small")],
)
def test_an_image_of_a_shape_that_the_model_cannot_take_is_named(
    tiny, files, model_type, size, phrase
):
    media = Media("image", files.picture(0, *size).read_bytes())
    with refused("media.unprocessable", phrase):
        list(tiny(model_type).encoder.prepare(media, {})[1])
