"""What release 0.1.0 stored opens whole. Its files in golden/ are never written again."""

import base64
import json

import msgpack
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from mmhandoff import core
from mmhandoff.adapters.models import identity
from mmhandoff.client import load, save
from mmhandoff.core import FrameGroup, Grid, ModelIdentity, PromptFormat, Span
from tests.compat.golden_messages import GOLDEN

FOLDER = GOLDEN / "0.1.0"
READERS = {
    "handoff.binpb": lambda path: core.from_bytes(path.read_bytes()),
    "envelope.msgpack": lambda path: core.from_msgpack(path.read_bytes()),
    "envelope.json": lambda path: core.from_json(json.loads(path.read_text())),
    "saved.safetensors": load,
}
MODEL = ModelIdentity(
    family="test",
    vision_digest="v",
    tokenizer_digest="t",
    processor_digest="p",
    position_scheme="mrope",
    hidden_size=2,
    deepstack_levels=2,
    dtype="bfloat16",
    format=PromptFormat(16, 0, 1, 2, True, (3,), (4,)),
)
# A video of two 2x2 groups, a 1x2 image, and a video of two 1x2 groups that has lost a cell.
LAYOUT = """
    9 8 8 3 1 1 1 1 4 8 8 3  1  1  1  1  4  9   3  0  0  4   8  8  3  1  1  4  8  8  3  1  4  9
    0 1 2 3 4 4 4 4 6 7 8 9 10 10 10 10 12 13  14 15 15 17  18 19 20 21 21 23 24 25 26 27 29 30
    0 1 2 3 4 4 5 5 6 7 8 9 10 10 11 11 12 13  14 15 15 17  18 19 20 21 21 23 24 25 26 27 29 30
    0 1 2 3 4 5 4 5 6 7 8 9 10 11 10 11 12 13  14 15 16 17  18 19 20 21 22 23 24 25 26 28 29 30
"""
IDS, *POSITIONS = (list(map(int, line.split())) for line in LAYOUT.strip().splitlines())


@pytest.mark.parametrize("name", READERS)
def test_a_stored_handoff_means_what_it_did(name):
    handoff = READERS[name](FOLDER / name)
    checked = core.check(handoff, model=MODEL)
    assert (handoff.version.major, handoff.version.minor, handoff.model.name) == (1, 0, "golden")
    assert (handoff.cache_salt, handoff.mrope.delta) == ("tenant", -3)
    assert msgpack.unpackb(handoff.extensions["engine"]) == {"blocks": [1, 2]}

    video, image, pruned = handoff.items
    assert [(item.modality, item.content_key, item.grid) for item in handoff.items] == [
        ("video", b"key 0", Grid(2, 4, 4)),
        ("image", b"key 1", Grid(1, 2, 4)),
        ("video", b"key 2", Grid(2, 2, 4)),
    ]
    assert video.groups == (
        FrameGroup(0.15, Span(0, 4), Span(1, 2)),
        FrameGroup(1.5, Span(4, 4), Span(9, 2)),
    )
    assert (video.runs, video.special_token_offsets) == ((Span(4, 4), Span(12, 4)), (3, 8, 11, 16))
    assert (video.seconds_per_step, image.seconds_per_step) == (0.5, None)
    assert (video.retention_mask, pruned.kept_cells().tolist()) == (None, [0, 1, 3])

    window = checked.window(0, 34)
    assert (window.token_ids.tolist(), window.positions.tolist()) == (IDS, POSITIONS)
    assert checked.decode_positions(34, 35).tolist() == [[31]] * 3
    step = window.gather([item.rows.array() for item in handoff.items])
    rows = np.hstack(step[:, window.media_mask]).astype(int)
    assert rows.ravel().tolist() == [*range(48), *range(64, 76), *range(128, 146)]


def test_what_is_stored_today_has_the_layout_that_earlier_releases_read(tmp_path):
    def tensors(path):
        return dict(safetensors.deserialize(path.read_bytes()))

    message = (FOLDER / "handoff.binpb").read_bytes()
    handoff = core.from_bytes(message)
    assert core.to_bytes(handoff) == message
    packed = msgpack.unpackb(core.to_msgpack(handoff))
    assert packed.items() >= {"mmhandoff": 1, "handoff": message}.items()
    text = base64.b64encode(message).decode()
    assert core.to_json(handoff).items() >= {"mmhandoff": 1, "handoff": text}.items()
    save(handoff, tmp_path / "saved")
    assert tensors(tmp_path / "saved").items() >= tensors(FOLDER / "saved.safetensors").items()


def test_keys_and_tensors_that_a_later_release_adds_are_passed_over(tmp_path):
    handoff = load(FOLDER / "saved.safetensors")
    packed = msgpack.unpackb(core.to_msgpack(handoff)) | {"later": [1]}
    assert core.from_msgpack(msgpack.packb(packed)) == handoff
    assert core.from_json(core.to_json(handoff) | {"later": [1]}) == handoff
    stored = safetensors.deserialize((FOLDER / "saved.safetensors").read_bytes())
    tensors = {name: np.frombuffer(tensor["data"], np.uint8) for name, tensor in stored}
    safetensors.numpy.save_file(tensors | {"later": np.ones(2)}, tmp_path / "saved", {"a": "b"})
    assert load(tmp_path / "saved") == handoff


def test_a_checkpoints_digests_never_change_since_saved_handoffs_name_them(tmp_path):
    from mmhandoff.adapters.models.families import FAMILIES

    names = "model.visual.blocks.0.w model.vision_model.w model.connector.w model.language_model.w"
    weights = {name: np.arange(4, dtype=np.float32) + len(name) for name in names.split()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = {"vision_config": {"depth": 1, "dtype": "float32"}, "scale_factor": 4}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text('{"patch_size": 16, "rescale": 0.5}')
    (tmp_path / "chat_template.jinja").write_text("{{ é }}", encoding="utf-8")

    def vision(family):
        return identity.vision_digest(tmp_path, FAMILIES[family].vision_weights)

    qwen = "qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 cosmos3_omni"
    assert set(map(vision, qwen.split())) == {"33a06663afc3064fa7575b6f274dbdb4"}
    assert vision("smolvlm") == "9ffedae3b2fd671cac323f1a05598e27"
    assert identity.tokenizer_digest({"é": 1, "a": 0}) == "8908a669a57eaab0d559d09e538b7859"
    assert identity.processor_digest(tmp_path) == "7362f655a248c43c3c77899b164af9fb"
