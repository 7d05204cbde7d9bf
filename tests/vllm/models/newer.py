"""Tiny checkpoints, their encoders and the oracle, under the main environment's transformers.

One process serves model after model, since importing torch takes longer than testing one.
"""

import asyncio
import json
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors.torch import load_file, save_file

from mmhandoff.adapters.interface import Backend
from mmhandoff.adapters.transformers.encoder import TransformersEncoder
from mmhandoff.client import Client
from mmhandoff.core import Limits
from tests.support import services, tiny_models
from tests.support.oracle import Expected, Oracle


@dataclass
class Model:
    """It lasts until the next is opened."""

    folder: Path
    address: str
    client: Client
    answers: list
    dtype: str = "float32"


class Models:
    def __init__(self):
        command = [services.ROOT / ".venv/bin/python", "-m", __name__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, cwd=services.ROOT, text=True, **pipes)
        self._client = None

    def open(self, folder, model_type, requests=()):
        self._close_client()
        print(json.dumps([str(folder), model_type, requests]), file=self._process.stdin, flush=True)
        address, answers = json.loads(self._process.stdout.readline())
        self._client = Client(encoder=address)
        return Model(folder, address, self._client, [Expected(**each) for each in answers])

    def _close_client(self):
        if self._client:
            self._client.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._close_client()
        with self._process:
            self._process.terminate()


def as_published(folder, model_type):
    """vLLM reads these only in their publishers' forms, which transformers does not write."""
    config = tiny_models.read_json(folder / "config.json")
    if model_type == "kimi_k25":
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        weights = {
            re.sub(r"^(language_model\.(model\.)?)blocks\.", r"\1layers.", name).removeprefix(
                "model."
            ): weight.clone()
            for name, weight in load_file(folder / "model.safetensors").items()
        }
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if model_type == "cosmos3_omni":
        config["architectures"] = ["Cosmos3ForConditionalGeneration"]
        (folder / "transformer").mkdir()
        for shard in folder.glob("*.safetensors"):
            shard.rename(folder / "transformer" / shard.name)
        index = folder / "model.safetensors.index.json"
        index.write_text(index.read_text().replace('"model-', '"transformer/model-'))
    if model_type == "cosmos3_edge":
        (folder / "transformer").mkdir()
        shard = "transformer/model.safetensors"
        names = load_file((folder / "model.safetensors").rename(folder / shard))
        index = {"metadata": {}, "weight_map": dict.fromkeys(names, shard)}
        tiny_models.write_json(folder / "model.safetensors.index.json", index)
    if model_type == "qianfan_ocr":
        weights = {
            name.replace("language_model.model.encoder.", "language_model.model."): weight.clone()
            for name, weight in load_file(folder / "model.safetensors").items()
        }
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tiny_models.write_json(folder / "config.json", config)


async def serve(replies):
    from tests.support import checkpoints  # its recipes need this release

    line = sys.stdin.readline()
    while line:
        name, model_type, requests = json.loads(line)
        build = tiny_models.build if model_type in tiny_models.FAMILIES else checkpoints.build
        folder = build(Path(name), model_type)
        as_published(folder, model_type)
        oracle = Oracle(folder)
        answers = [asdict(oracle.answer(request)) for request in requests]
        backend = Backend(name=name, folder=folder, limits=Limits(), device="cpu", dtype="float32")
        async with services.encoder_here(TransformersEncoder(backend)) as address:
            print(json.dumps([address, answers]), file=replies, flush=True)
            line = await asyncio.to_thread(sys.stdin.readline)


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr
    asyncio.run(serve(replies))
