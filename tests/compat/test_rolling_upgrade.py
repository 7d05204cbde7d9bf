"""This release among peers of a later one, in both directions, over sockets."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from types import SimpleNamespace

import grpc
import pytest

from mmhandoff import core
from mmhandoff.client import AsyncClient, load, save
from mmhandoff.rpc.status import typed_errors
from tests.compat import newer, schemas
from tests.support import services, synthetic
from tests.support.refusals import refused

RECIPE = synthetic.recipe(cells=600, steps=4)  # several blocks
REQUEST = synthetic.request(RECIPE)


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    return schemas.compiled(schemas.copy(tmp_path_factory.mktemp("newer"), schemas.extend))


@pytest.fixture
def make(pool):
    """Builds a message of the newer schema, with its new fields set."""
    return lambda name, **fields: newer.modernise(schemas.message_class(name, pool)(**fields))


@pytest.fixture
def among_newer(rig, pool):
    """A client of this release, with a newer encoder, and a prefill service of either release."""

    @asynccontextmanager
    async def start(transport="auto"):
        encoder, prefill = (
            newer.Service(pool, f"{kind}Service") for kind in ("Encoder", "Prefill")
        )
        async with AsyncExitStack() as stack:
            enter = stack.enter_async_context
            ours = (await enter(rig.here(transport, advertise=encoder.address))).addresses
            await enter(encoder.in_front_of(ours["encoder"]))
            await enter(prefill.in_front_of(ours["prefill"]))
            client = partial(AsyncClient, encoder=encoder.address)
            yield SimpleNamespace(
                encoder=encoder,
                prefill=prefill,
                to_ours=await enter(client(prefill=ours["prefill"])),
                to_newer=await enter(client(prefill=prefill.address)),
            )

    return start


@pytest.fixture
async def callers(rig, pool):
    """A newer caller's view of this release's services."""
    async with (
        rig.here() as client,
        grpc.aio.insecure_channel(client.addresses["encoder"]) as encoder,
        grpc.aio.insecure_channel(client.addresses["prefill"]) as prefill,
    ):
        yield SimpleNamespace(
            encoder=newer.Caller(pool, "EncoderService", encoder),
            prefill=newer.Caller(pool, "PrefillService", prefill),
            client=client,
        )


def upload(make, part=None, **chat):
    part = part or {"video": {"upload_bytes": len(RECIPE["video"])}}
    first = make("EncodeRequest", chat={"messages": [{"role": "user", "parts": [part]}], **chat})
    return [first, make("EncodeRequest", data=RECIPE["video"])]


@pytest.mark.parametrize("transport", ["auto", "bulk_socket", "grpc"])
async def test_a_newer_encoders_unknown_transport_is_passed_over(rig, among_newer, transport):
    async with among_newer(transport) as peers:
        answer = await rig.answers(peers.to_ours, RECIPE)
        await services.until_nothing_is_held(peers.to_ours)
    assert answer.timings["transport"] == transport.replace("auto", "shared_memory")
    offered = peers.encoder.sent["Encode"][0].handoff.items[0].rows.lease.locations
    assert offered[0].newer_choice
    assert peers.encoder.sent["Fetch"][0].held.locations[0].newer_choice


@pytest.mark.parametrize(
    "carry",
    [
        lambda handoff: handoff,
        lambda handoff: core.from_msgpack(core.to_msgpack(handoff)),
        lambda handoff: core.from_json(json.loads(json.dumps(core.to_json(handoff)))),
    ],
    ids=["relay", "msgpack", "json"],
)
async def test_unknown_fields_pass_through_between_newer_services(rig, among_newer, carry):
    async with among_newer() as peers, await peers.to_newer.encode(REQUEST) as handoff:
        answer = await peers.to_newer.generate(carry(handoff), REQUEST).result()
        assert (await peers.to_newer.prefill_info()).info.major == 1
    assert answer.token_ids == rig.expected(RECIPE)
    [sent], [received] = peers.encoder.sent["Encode"], peers.prefill.received["Generate"]
    assert received.handoff == sent.handoff
    assert received.handoff.items[0].groups[3].rows.later == "later in Span"
    assert not received.later  # what this release does not know, it does not set


async def test_unknown_fields_are_kept_in_a_saved_file(among_newer, tmp_path):
    async with among_newer() as peers:
        async with await peers.to_newer.encode(REQUEST) as handoff:
            save(await peers.to_newer.fetch(handoff), tmp_path / "saved")
        await peers.to_newer.check(load(tmp_path / "saved"))
    [sent], [received] = peers.encoder.sent["Encode"], peers.prefill.received["Check"]
    for handoff in (sent.handoff, received.handoff):
        handoff.items[0].rows.ClearField("source")  # a lease before, and bytes after
    assert received.handoff == sent.handoff


@pytest.mark.parametrize(
    ("rule", "path", "value", "name"),
    [
        ("version.feature_unsupported", "version.required_features", ["scales"], "'scales'"),
        ("version.major_unsupported", "version.major", 2, "major version 2"),
        ("item.modality_unsupported", "item.modality", "audio", "'audio'"),
        ("model.dtype_unsupported", "model.dtype", "float8_e4m3", "'float8_e4m3'"),
        ("model.scheme_unsupported", "model.position_scheme", "spiral", "'spiral'"),
    ],
)
async def test_what_this_release_cannot_honour_is_refused_by_name(
    rig, among_newer, rule, path, value, name
):
    def edit(response):
        if response.DESCRIPTOR.name == "EncodeResponse":
            handoff, (part, field) = response.handoff, path.split(".")
            owner = handoff.items[0] if part == "item" else getattr(handoff, part)
            owner.MergeFrom(type(owner)(**{field: value}))

    async with among_newer() as peers:
        peers.encoder.edit = edit
        with refused(rule, name, kind=core.InvalidHandoffError):
            await peers.to_ours.chat(REQUEST).result()
        await services.until_nothing_is_held(peers.to_ours)
        assert not peers.encoder.received["Fetch"]
        peers.encoder.edit = lambda response: None
        await rig.answers(peers.to_ours, RECIPE)


async def test_a_newer_caller_is_served_by_this_release(rig, callers, make):
    assert (await callers.encoder("Info", make("EncoderServiceInfoRequest"))).info.major == 1
    handoff = (await callers.encoder("Encode", upload(make))).handoff
    assert not handoff.later
    lease_ids = [handoff.items[0].rows.lease.id]
    assert (await callers.encoder("Renew", make("RenewRequest", lease_ids=lease_ids))).lease_seconds

    fetch = make("FetchRequest", lease_id=lease_ids[0], row_stop=2400)
    rows = b"".join([response.block.data async for response in callers.encoder("Fetch", fetch)])
    assert rows == b"".join(
        each.tobytes() for each in synthetic.blocks(rig.encoder.model, 600, 4, 0)
    )

    await callers.prefill("Check", make("CheckRequest", handoff=handoff))
    generate = make("GenerateRequest", handoff=handoff, sampling={"max_tokens": 8})
    tokens = [each.token_ids[0] async for each in callers.prefill("Generate", generate)]
    assert tuple(tokens) == rig.expected(RECIPE)
    await callers.encoder("Release", make("ReleaseRequest", lease_ids=lease_ids))
    await services.until_nothing_is_held(callers.client)


async def test_a_newer_caller_is_told_what_this_release_lacks(callers, make):
    with refused("rpc.unimplemented"), typed_errors("prefill"):
        await callers.prefill("Later", make("CheckRequest"))
    for part in ({"newer_choice": "audio"}, {"video": {"newer_choice": "an object store"}}):
        with refused("request.unsupported", "messages[0].content[0]"), typed_errors("the encoder"):
            await callers.encoder("Encode", upload(make, part)[:1])
    with refused("version.feature_unsupported", "'tools'"), typed_errors("the encoder"):
        await callers.encoder("Encode", upload(make, required_features=["tools"])[:1])

    handoff = (await callers.encoder("Encode", upload(make))).handoff
    generate = make("GenerateRequest", handoff=handoff, required_features=["penalties"])
    with refused("version.feature_unsupported", "'penalties'"), typed_errors("prefill"):
        await callers.prefill("Generate", generate).read()
    fetch = make("FetchRequest", lease_id=handoff.items[0].rows.lease.id, transport="newer_choice")
    with refused("fetch.no_transport", "'newer_choice'"), typed_errors("the encoder"):
        await callers.encoder("Fetch", fetch).read()
    handoff.items[0].rows.newer_choice = "an object store"
    with refused("tensor.no_source", "items[0].rows"), typed_errors("prefill"):
        await callers.prefill("Check", make("CheckRequest", handoff=handoff))
