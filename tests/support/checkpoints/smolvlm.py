"""SmolVLM, whose real weights other tests use."""

import transformers as hf

from tests.support.checkpoints.idefics import CELLS, MARKERS, SIGLIP
from tests.support.checkpoints.kit import LOW_THETA, recipe, text_config, tokenizer
from tests.support.tiny_models import real_template


@recipe("smolvlm", real_template=True)
def smolvlm(_):
    tokens = tokenizer([*MARKERS, *CELLS, "<global-img>"], bos="<|im_start|>")
    config = hf.SmolVLMConfig(
        text_config=text_config(tokens, model_type="llama", rope_theta=LOW_THETA),
        vision_config=dict(SIGLIP),
        image_token_id=tokens.convert_tokens_to_ids("<image>"),
        pad_token_id=tokens.pad_token_id,
    )
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    videos = hf.SmolVLMVideoProcessor(**sizes | {"size": {"longest_edge": 32}}, fps=1, num_frames=4)
    images, template = hf.SmolVLMImageProcessor(**sizes), real_template("smolvlm_v2")
    return config, hf.SmolVLMProcessor(images, tokens, videos, 4, template)
