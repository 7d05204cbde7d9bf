"""Mistral's releases hold the config, the tokenizer and the weights in two formats each."""

import shutil
from importlib.resources import files as package_files

import torch
from safetensors.torch import save_file
from vllm.tokenizers import get_tokenizer

from mmhandoff.adapters.vllm.plugin import TOKENIZER_MODE
from tests.support import tiny_models
from tests.support.chats import ask, image
from tests.vllm.bench import Bench

PARAMS = {
    "dim": 64,
    "n_layers": 2,
    "head_dim": 16,
    "hidden_dim": 96,
    "n_heads": 4,
    "n_kv_heads": 2,
    "norm_eps": 1e-5,
    "vocab_size": 131072,
    "max_position_embeddings": 8192,
}


def test_vllm_reads_the_files_that_the_encoder_reads(models, files, tmp_path):
    """The files in Mistral's format describe another model here, so that reading one shows."""
    model = models.open(tmp_path, "mistral3", [request := ask(image(files.picture(0)), "Well?")])
    tekken = package_files("mistral_common") / "data/tekken_240911.json"
    shutil.copy(tekken, tmp_path / "tekken.json")
    tiny_models.write_json(tmp_path / "params.json", PARAMS)
    save_file({"tok_embeddings.weight": torch.zeros(8, 64)}, tmp_path / "consolidated.safetensors")
    [expected] = model.answers
    with Bench(model) as bench, model.client.encode(request) as handoff:
        assert bench.run(bench.render(handoff)).differences(expected) == []
        text = bench.target.tokenizer.decode(expected.prompt, skip_special_tokens=False)
        of_server = get_tokenizer(tmp_path, tokenizer_mode=TOKENIZER_MODE)
        for tokenizer in (bench.engine.tokenizer, of_server):
            assert tokenizer.decode(expected.prompt, skip_special_tokens=False) == text
