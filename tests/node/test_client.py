"""The example in client/node, which shares no code with the services."""

import asyncio
import json
import os
import re
import subprocess
from hashlib import sha256

import pytest

from mmhandoff.client import AsyncClient
from mmhandoff.transport import grpc_stream
from tests.compat import framing_0_1_0, newer, schemas
from tests.compat.test_protocol_page import CHECKSUMS
from tests.support import synthetic
from tests.support.chats import ask, image, video
from tests.support.oracle import TOLERANCE
from tests.support.relay import relay
from tests.support.services import ROOT, until_nothing_is_held

FOLDER = ROOT / "client/node"
RECIPE = synthetic.recipe(600, steps=4)  # several blocks


async def node(*words, **environment):
    done = await asyncio.to_thread(
        subprocess.run,
        ["node", *words],
        cwd=FOLDER,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stderr == ""
    printed = json.loads(done.stdout)
    assert done.returncode == ("rule" in printed)
    return printed


def example(addresses, *words, **environment):
    flags = [f"--{name}={address}" for name, address in addresses.items()]
    return node("example.js", *flags, "--max-tokens=8", *words, **environment)


@pytest.fixture
def recipe_flag(tmp_path):
    (tmp_path / "recipe").write_bytes(RECIPE["video"])
    return f"--video={tmp_path}/recipe"


async def test_it_gets_the_rows_and_the_answer_that_the_sdk_gets(qwen, qwen_services, files):
    picture, clip = files.picture(0, 1024, 768), files.clip()
    assert picture.stat().st_size > 2 << 20  # so its upload takes several messages
    printed = await example(qwen_services, f"--image={picture}", f"--video={clip}", "What is")

    request = ask(image(picture), video(clip), "What is", max_tokens=8)
    async with AsyncClient(**qwen_services) as client:
        assert (await client.encoder_info()).held_bytes == 0
        async with await client.encode(request) as handoff:
            items = (await client.fetch(handoff)).items
            answer = await client.generate(handoff, request).result()
    assert printed == {
        "rows": [sha256(item.rows.source.data).hexdigest() for item in items],
        "text": answer.text,
        "tokenIds": list(answer.token_ids),
        "logprobs": pytest.approx(answer.logprobs, abs=TOLERANCE),
        "finishReason": answer.finish_reason,
    }
    assert printed["tokenIds"] == qwen.oracle.answer(request).token_ids


async def test_it_reads_the_rule_of_either_services_refusal(qwen_services, files, tmp_path):
    (tmp_path / "broken.png").write_text("not a picture")
    printed = await example(qwen_services, f"--image={tmp_path}/broken.png")
    assert printed["rule"] == "media.undecodable"
    printed = await example(qwen_services, f"--image={files.picture()}", "--max-tokens=0")
    assert printed["rule"] == "sampling.invalid"
    assert "max_tokens" in printed["message"]


async def test_it_notices_one_wrong_bit_in_a_block(qwen_services, files):
    picture, seen = files.picture(1, 512, 512), bytearray()
    async with AsyncClient(**qwen_services) as client:
        async with await client.encode(ask(image(picture))) as handoff:
            first_row = (await client.fetch(handoff)).items[0].rows.source.data[:16]

        def damage(data, before):
            seen.extend(data)
            if before <= (at := seen.find(first_row) + 16) < len(seen) and first_row in seen:
                seen[at] ^= 1
            return bytes(seen[before:])

        async with relay(lambda: qwen_services["encoder"], damage) as damaging:
            printed = await example(qwen_services | {"encoder": damaging}, f"--image={picture}")
            await until_nothing_is_held(client)
    assert printed["rule"] == "fetch.checksum_mismatch"


@pytest.mark.parametrize("inline_bytes", [0, 8 << 20])
async def test_it_takes_large_rows_in_blocks_or_inline_and_shows_a_token(
    rig, recipe_flag, tmp_path, inline_bytes
):
    (tokens := tmp_path / "tokens").write_text("secret")
    async with rig.here(
        "auto", {"token_file": tokens}, token_file=tokens, inline_bytes=inline_bytes
    ) as client:
        printed = await example(client.addresses, recipe_flag, MMHANDOFF_TOKEN="secret")
        assert (await example(client.addresses, recipe_flag))["rule"] == "auth.token"
    rows = b"".join(each.tobytes() for each in synthetic.blocks(rig.encoder.model, 600, 4, 0))
    assert printed["rows"] == [sha256(rows).hexdigest()]
    assert tuple(printed["tokenIds"]) == rig.expected(RECIPE)


async def test_it_cannot_read_blocks_as_0_1_0_framed_them(rig, recipe_flag, monkeypatch):
    monkeypatch.setattr(grpc_stream, "serialise", framing_0_1_0.serialise)
    async with rig.here() as client:
        printed = await example(client.addresses, recipe_flag)
    assert printed["rule"] == "fetch.block_misplaced"
    assert "0 rows" in printed["message"]


async def test_it_relays_fields_that_it_does_not_know(rig, recipe_flag, tmp_path_factory):
    pool = schemas.compiled(schemas.copy(tmp_path_factory.mktemp("newer"), schemas.extend))
    encoder, prefill = (newer.Service(pool, f"{kind}Service") for kind in ("Encoder", "Prefill"))
    async with (
        rig.here() as ours,
        encoder.in_front_of(ours.addresses["encoder"]),
        prefill.in_front_of(ours.addresses["prefill"]),
    ):
        printed = await example(
            {"encoder": encoder.address, "prefill": prefill.address}, recipe_flag
        )
    assert tuple(printed["tokenIds"]) == rig.expected(RECIPE)
    [sent], [received] = encoder.sent["Encode"], prefill.received["Generate"]
    assert received.handoff == sent.handoff
    assert received.handoff.later


async def test_it_gets_the_protocol_pages_checksums():
    code = """
        import { checksumOf } from "./client.js";
        const sums = process.argv.slice(1).map((hex) => checksumOf(Buffer.from(hex, "hex")));
        console.log(`[${await Promise.all(sums)}]`);
    """
    found = await node("--input-type=module", "-e", code, *(data.hex() for data in CHECKSUMS))
    assert found == list(CHECKSUMS.values())


def test_versions_are_exact_and_the_lock_file_names_no_host():
    wanted = json.loads((FOLDER / "package.json").read_text())["dependencies"]
    assert all(re.fullmatch(r"[\d.]+", version) for version in wanted.values())
    assert "://" not in (FOLDER / "package-lock.json").read_text()
