"""Which peers an encoder may call, and the credentials that it shows them."""

import asyncio

import pytest

from mmhandoff.client import AsyncClient, Tls
from mmhandoff.rpc.address import join_address
from tests.support import pieces
from tests.support.certificates import issue
from tests.support.rig import Rig
from tests.support.sharing import CELLS, at_home, fleet
from tests.support.synthetic import recipe


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path, 64, encoder=pieces.Encoder)


@pytest.mark.parametrize(
    "settings",
    [{"allow_encoder": ("127.0.0.2",)}, {"listen": "unix:{folder}/lead"}],
    ids=["not listed", "no list, and not a neighbour"],
)
async def test_an_encoder_does_not_dial_what_its_operator_has_not_allowed(rig, caplog, settings):
    dialled = []
    settings = settings | {
        "listen": settings.get("listen", "127.0.0.1:0").format(folder=rig.folder)
    }
    async with (
        await asyncio.start_server(lambda *pair: dialled.append(pair), "127.0.0.1", 0) as trap,
        fleet(rig, settings) as alone,
    ):
        addresses = [*alone.backends, join_address(*trap.sockets[0].getsockname())]
        async with AsyncClient(encoder=addresses, prefill=alone.prefill) as client:
            await rig.answers(client, next(at_home(addresses[0], addresses, 8)))
    assert not dialled
    assert "lease.encoder_not_allowed; see --allow-encoder" in caplog.text


async def test_encoders_that_a_network_can_reach_work_alone_until_given_a_list(
    rig, caplog, monkeypatch
):
    monkeypatch.setattr("mmhandoff.server.encoder.fleet.is_local", lambda _: False)
    for settings, num_working in [({}, 1), ({"allow_encoder": ("127.0.0.1",)}, 2)]:
        async with fleet(rig, settings, settings) as client:
            await rig.answers(client, recipe(CELLS, 8))
            assert sum(bool(each.batches) for each in client.backends.values()) == num_working
    assert caplog.text.count("without --allow-encoder none is asked") == 1


async def test_encoders_on_sockets_in_one_folder_share_with_no_list(rig):
    async with fleet(rig, *({"listen": f"unix:{rig.folder}/{name}"} for name in "ab")) as client:
        await rig.answers(client, recipe(CELLS, 8))
        assert all(backend.batches for backend in client.backends.values())


async def test_a_peer_is_called_under_mutual_tls_with_the_callers_token(rig):
    files = issue(rig.folder, "fleet")
    shared = {"tls_cert": files.cert, "tls_key": files.key, "tls_ca": files.ca}
    settings = []
    for name in ("one", "two", "prefill"):
        (path := rig.folder / name).write_text(f"{name}\ncaller\nprefill\n")
        settings.append(shared | {"tls_client_ca": files.ca, "token_file": path})
    tls = Tls(ca=files.ca, cert=files.cert, key=files.key)
    async with fleet(rig, *settings[:2], prefill=settings[2], tls=tls, token="caller") as client:
        await rig.answers(client, recipe(CELLS, 8))
        assert all(backend.batches for backend in client.backends.values())
