"""Models that hear through a Whisper encoder."""

import transformers as hf

from tests.support.checkpoints.kit import LOW_THETA, recipe, text_config, tokenizer


@recipe("qwen2_audio", real_template=True)
def qwen2_audio(_):
    tokens = tokenizer(["<|im_start|>", "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"])
    tower = {"d_model": 32, "encoder_ffn_dim": 48, "encoder_attention_heads": 2}
    config = hf.Qwen2AudioConfig(
        text_config=text_config(tokens, model_type="qwen2", rope_theta=LOW_THETA),
        audio_config=tower | {"encoder_layers": 1, "num_mel_bins": 16},
        audio_token_index=tokens.convert_tokens_to_ids("<|AUDIO|>"),
    )
    return config, hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(feature_size=16), tokens)
