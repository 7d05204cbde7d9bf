"""Models with Pixtral's tower, which ends each line of a picture with a token of text."""

import transformers as hf

from tests.support.checkpoints.gemma import TOWER
from tests.support.checkpoints.kit import LOW_THETA, recipe, text_config, tokenizer
from tests.support.tiny_models import real_template

PIXTRAL = TOWER | {"model_type": "pixtral", "image_size": 112, "patch_size": 14}


def mistral_tokenizer():
    paired = "INST SYSTEM_PROMPT MODEL_SETTINGS AVAILABLE_TOOLS TOOL_RESULTS THINK"
    special = [f"[{slash}{name}]" for name in paired.split() for slash in ("", "/")]
    special += ["[TOOL_CALLS]", "[ARGS]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    return tokenizer(special, bos="<s>", eos="</s>", adds_bos=True)


def pixtral_processor(tokens, template):
    images = hf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    return hf.PixtralProcessor(
        images, tokens, patch_size=14, spatial_merge_size=2, chat_template=real_template(template)
    )


@recipe("mistral3", real_template=True)
def mistral3(_):
    tokens = mistral_tokenizer()
    config = hf.Mistral3Config(
        text_config=text_config(
            tokens, model_type="mistral", rope_theta=LOW_THETA, sliding_window=None
        ),
        vision_config=dict(PIXTRAL),
        image_token_index=tokens.convert_tokens_to_ids("[IMG]"),
        tie_word_embeddings=False,
    )
    return config, pixtral_processor(tokens, "mistral_medium_3_5")
