"""The multimodal types in transformers that are refused even under --allow-model-type, and why."""

_REASONS = {
    # It has no row per token of a chat.
    "it is an encoder-decoder, which reads images by cross-attention": (
        "florence2 pix2struct pp_formulanet t5gemma2 udop vision-encoder-decoder"
    ),
    "it reads media by cross-attention, so it has no row per token": "blip evolla idefics mllama",
    "it does not write a chat's answer token by token": "diffusion_gemma pi0 pi05 shieldgemma2",
    "it reads only text; a checkpoint that adds a tower has the type mistral3": "mistral4",
    "its rows depend on the prompt's text as well as on pixels": "instructblip instructblipvideo",
    "its processor takes one prompt, and not a chat": "blip-2 fuyu git kosmos-2 paligemma",
    # Its processor does not write each item by itself.
    "its processor does not tell what it writes for an item": (
        "idefics2 nemotron_h_omni pp_chart2table"
    ),
    "its processor numbers each image by its place in the prompt": "minicpm_ocr minicpmv4_6",
    "its processor adds text outside the chat template": "janus",
    "its processor refuses a prompt that has no image": "got_ocr2",
    # Its rows do more than take the place of pads.
    "it makes an image's rows with the language model's own embeddings": "apertus1p5",
    "it adds rows to the pads' embeddings, and attends both ways across images": "molmo2",
    "it also puts rows at tokens that are not pads": "molmo3 ovis2 ovis2_5",
    "it adds rows only at later layers of its own choice": "granite4_vision",
    "its attention must know the prompt's length before the first chunk": "unlimited_ocr",
    "it sends an image's tokens and markers to experts of their own": "ernie4_5_vl_moe",
    # A handoff cannot describe its positions.
    "its positions are neither plain nor the mRoPE that a handoff describes": (
        "hunyuan_vl hy_v4_vl minicpmv4_7 qwen2_5_omni qwen2_5_omni_thinker "
        "qwen3_omni_moe qwen3_omni_moe_thinker"
    ),
}

UNSERVED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
