"""Model types that cannot be a chat model with a row per token, or that need another package."""

from tests.support.checkpoints.kit import NOT_TRIED

_REASONS = {
    "it is an encoder-decoder model, which reads images by cross-attention": (
        "florence2 pix2struct pp_formulanet udop vision-encoder-decoder"
    ),
    "it reads images by cross-attention, so it has no row per token": "blip",
    "it reads proteins by cross-attention, and takes no images": "evolla",
    "it is a robot policy, which gives actions and no text": "pi0 pi05",
    "its rows depend on the prompt's text as well as on pixels": "instructblip instructblipvideo",
    "it turns an image into discrete tokens of its own vocabulary": "chameleon emu3",
    "its processor takes no chat, and puts one image before the text": "blip-2 fuyu",
    "its processor takes no chat, and marks an image by a mask, with no placeholder": "kosmos-2",
    "it puts an image's rows before the text, with no tokens standing for them": "git",
    "its processor does not expand an image's placeholder": "pp_chart2table",
    "its vision tower needs timm, which the tests do not install": "fast_vlm perception_lm",
}
NOT_TRIED.update({name: reason for reason, names in _REASONS.items() for name in names.split()})
