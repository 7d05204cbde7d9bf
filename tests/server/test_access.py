"""Who may call a service, where it listens, and what an edited handoff can reach."""

import asyncio
import socket
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from mmhandoff.client import AsyncClient, Tls
from mmhandoff.core import (
    InvalidHandoffError,
    LeaseLostError,
    NotAllowedError,
    TensorHandle,
    UnauthenticatedError,
)
from mmhandoff.rpc.channels import open_channel
from mmhandoff.rpc.encoder_channels import EncoderChannels
from mmhandoff.rpc.status import typed_errors
from mmhandoff.server import handler
from mmhandoff.server.listening import try_settings
from mmhandoff.server.settings import EncoderSettings, PrefillSettings
from tests.support import synthetic
from tests.support.certificates import issue
from tests.support.chats import ask, image
from tests.support.layouts import edit
from tests.support.oracle import differences
from tests.support.refusals import refused
from tests.support.relay import relay
from tests.support.services import encoder_here, health, here, prefill_here
from tests.support.synthetic import recipe, request

VIDEO = recipe(256, steps=4)


@pytest.fixture
def tokens(tmp_path):
    (path := tmp_path / "tokens").write_bytes(b"\xef\xbb\xbfnew-secret\r\n\r\nold-secret\r\n")
    return path


@pytest.mark.parametrize("transport", ["shared_memory", "bulk_socket", "grpc"])
async def test_any_token_in_the_file_opens_both_services(rig, tokens, transport):
    async with rig.here(transport, {"token_file": tokens}, token_file=tokens) as plain:
        for token in ("new-secret", "old-secret\n"):
            async with AsyncClient(**plain.addresses, token=token) as client:
                await rig.answers(client, VIDEO)


@pytest.mark.parametrize("token", [None, "wrong", "new-secre", "new-secret2"])
async def test_every_call_refuses_a_wrong_token_but_health_needs_none(rig, tokens, token):
    async with (
        rig.here(prefill={"token_file": tokens}, token_file=tokens) as plain,
        AsyncClient(**plain.addresses, token="new-secret") as owner,
        AsyncClient(**plain.addresses, token=token) as client,
        await owner.encode(request(VIDEO)) as handoff,
    ):
        for call in (
            lambda: client.encode(request({"type": "video", "video": bytes(32 << 20)})),
            lambda: client.generate(handoff).result(),
            lambda: client.check(handoff),
            lambda: client.fetch(handoff),
            lambda: client.renew(handoff),
            lambda: client.release(handoff),
            client.encoder_info,
            client.prefill_info,
        ):
            with refused("auth.token", kind=UnauthenticatedError):
                await call()
        assert [await health(each) for each in plain.addresses.values()] == ["SERVING"] * 2
        assert (await owner.generate(handoff, request()).result()).token_ids == rig.expected(VIDEO)


async def test_prefill_needs_a_token_of_its_own_to_fetch_rows(rig, tokens):
    async with (
        rig.here(token_file=tokens) as plain,
        AsyncClient(**plain.addresses, token="new-secret") as client,
    ):
        with refused("auth.token", "EncoderService"):
            await rig.answers(client, VIDEO)


async def test_a_caller_of_prefill_need_not_hold_the_key_to_the_encoders(rig, tokens, tmp_path):
    (callers := tmp_path / "callers").write_text("caller")
    flags = f"--token-file={callers}", f"--encoder-token-file={tokens}"
    with rig.process("prefill", *flags) as prefill:
        async with (
            encoder_here(rig.encoder, token_file=tokens, shared_memory=False) as encoder,
            AsyncClient(encoder=encoder, prefill=prefill.address, token="new-secret") as owner,
            AsyncClient(encoder=encoder, prefill=prefill.address, token="caller") as caller,
            await owner.encode(request(VIDEO)) as handoff,
        ):
            answer = await caller.generate(handoff, request()).result()
            assert answer.token_ids == rig.expected(VIDEO)
            with refused("auth.token", "EncoderService"):
                await caller.fetch(handoff)
            with refused("auth.token", "PrefillService"):
                await owner.check(handoff)


def test_an_encoder_token_that_is_missing_is_found_before_the_model_loads(tmp_path):
    settings = PrefillSettings(model="", listen="127.0.0.1:0", encoder_token_file=tmp_path / "no")
    with refused("setting.invalid", "cannot read"):
        try_settings(settings)


def peak_mib(process):
    return int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) >> 10


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
async def test_a_strangers_message_to_health_is_never_held(rig, tokens, compression):
    large = health_pb2.HealthCheckRequest(service="x" * (64 << 20))
    with rig.process("encoder", f"--token-file={tokens}") as encoder:
        async with open_channel(encoder.address) as channel:
            stub, before = health_pb2_grpc.HealthStub(channel), peak_mib(encoder.process)
            checked = await stub.Check(large, compression=compression)
            watch = channel.stream_stream(  # the stub's would wait for its request to be read
                "/grpc.health.v1.Health/Watch", type(large).SerializeToString, checked.FromString
            )
            watched = await watch([large], compression=compression).read()
            assert checked.status == watched.status == checked.SERVING
            assert peak_mib(encoder.process) - before < 32

            with pytest.raises(grpc.aio.AioRpcError, match="NOT_FOUND"):
                await stub.Check(large, metadata=[("authorization", "Bearer new-secret")])
            assert peak_mib(encoder.process) - before > 64


def reflect(channel, *symbols, **options):
    asked = [reflection_pb2.ServerReflectionRequest(file_containing_symbol=s) for s in symbols]
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    return stub.ServerReflectionInfo(asked or None, **options)


async def test_a_stranger_may_ask_reflection_only_small_questions(rig, tokens):
    names, large = ["mmhandoff.v1.EncoderService", "grpc.health.v1.Health"], "x" * 5000
    async with encoder_here(rig.encoder, token_file=tokens) as address, open_channel(address) as to:
        answers = [each.WhichOneof("message_response") async for each in reflect(to, *names)]
        assert answers == ["file_descriptor_response"] * 2
        call = reflect(to)
        await call.write(reflection_pb2.ServerReflectionRequest(file_containing_symbol=large))
        with refused("limit.message_bytes", "4096"), typed_errors("the encoder"):
            await call.read()
        known = reflect(to, large, metadata=[("authorization", "Bearer new-secret")])
        assert (await known.read()).HasField("error_response")


async def test_strangers_messages_to_reflection_are_read_one_at_a_time(rig, tokens, monkeypatch):
    read, readers, most = handler._next_message, set(), 0

    async def counted(context, _):
        nonlocal most
        readers.add(context)
        most = max(most, len(readers))
        try:
            return await read(context, 0.2)
        finally:
            readers.remove(context)

    monkeypatch.setattr(handler, "_next_message", counted)
    async with encoder_here(rig.encoder, token_file=tokens) as address, open_channel(address) as to:
        silent = [reflect(to) for _ in range(4)]
        codes = await asyncio.gather(*(call.code() for call in silent))
    assert (codes, most) == ([grpc.StatusCode.DEADLINE_EXCEEDED] * 4, 1)


async def test_a_bad_token_is_described_and_not_repeated(rig, tmp_path):
    for text, phrase in [("", "holds no token"), ("Bearer hunter2", "no space")]:
        (tmp_path / "file").write_text(text)
        with refused("setting.invalid", phrase) as caught:
            async with rig.here(token_file=tmp_path / "file"):
                pass
        assert "hunter2" not in str(caught.value)
    with refused("setting.invalid", "the token"):
        AsyncClient(token="")


@pytest.mark.parametrize("is_secure", [True, False])
async def test_under_tls_no_row_crosses_in_the_clear(rig, tmp_path, is_secure):
    ours, seen = issue(tmp_path, "ours"), bytearray()
    own = {"tls_cert": ours.cert, "tls_key": ours.key} if is_secure else {}
    trust = {"tls_ca": ours.ca} if is_secure else {}
    async with (
        relay(lambda: encoder, lambda data, _: seen.extend(data) or data) as tapped,
        encoder_here(rig.encoder, advertise=tapped, shared_memory=False, **own) as encoder,
        prefill_here(rig.engine, **own, **trust) as prefill,
        AsyncClient(encoder=encoder, prefill=prefill, tls=Tls(ca=ours.ca) if own else None) as sdk,
    ):
        answer = await rig.answers(sdk, VIDEO)
    assert len(seen) >= answer.usage.fetched_bytes == 1 << 20  # so none went another way
    row = synthetic.block(256, 512, "bfloat16", 0)[7, :32].tobytes()
    assert (row in seen) != is_secure


async def test_real_processes_refuse_a_wrong_certificate_token_and_encoder(rig, tokens, tmp_path):
    ours, theirs = issue(tmp_path, "ours"), issue(tmp_path, "theirs")
    flags = [f"--tls-cert={ours.cert}", f"--tls-key={ours.key}", f"--tls-client-ca={ours.ca}"]
    flags.append(f"--token-file={tokens}")
    with rig.process("encoder", *flags) as listed, rig.process("encoder", *flags) as unlisted:
        trust = f"--tls-ca={ours.ca}", f"--allow-encoder={listed.address}"
        with rig.process("prefill", *flags, *trust) as prefill:
            right = {"encoder": listed.address, "tls": Tls(**vars(ours)), "token": "old-secret"}
            for rule, wrong in [
                ("rpc.unavailable", {"tls": Tls(ca=ours.ca, cert=theirs.cert, key=theirs.key)}),
                ("auth.token", {"token": "wrong"}),
                ("lease.encoder_not_allowed", {"encoder": unlisted.address}),
                (None, {}),
            ]:
                async with AsyncClient(prefill=prefill.address, **right | wrong) as client:
                    with refused(rule) if rule else nullcontext():
                        await rig.answers(client, VIDEO)


async def test_prefill_under_tls_can_read_a_plain_encoder_on_a_unix_socket(rig, tmp_path):
    ours = issue(tmp_path, "ours")
    async with (
        rig.here(
            prefill={"tls_cert": ours.cert, "tls_key": ours.key}, listen=f"unix:{tmp_path}/e"
        ) as plain,
        AsyncClient(prefill=plain.addresses["prefill"], tls=Tls(ca=ours.ca)) as client,
        await plain.encode(request(VIDEO)) as handoff,
    ):
        assert (await client.generate(handoff, request()).result()).token_ids == rig.expected(VIDEO)


def test_services_listen_on_loopback_unless_told_otherwise():
    addresses = [kind(model="").listen for kind in (EncoderSettings, PrefillSettings)]
    assert addresses == ["127.0.0.1:50051", "127.0.0.1:50052"]


@pytest.mark.parametrize("transport", ["shared_memory", "bulk_socket", "grpc"])
async def test_both_services_work_on_unix_sockets(rig, tmp_path, monkeypatch, transport):
    monkeypatch.chdir(tmp_path)
    async with rig.here(transport, {"listen": f"unix://{tmp_path}/p"}, listen="unix:e") as client:
        answer = await rig.answers(client, VIDEO)
    assert answer.handoff.leases[0].address == f"unix:{tmp_path}/e"


async def test_a_unix_socket_is_taken_over_from_the_dead_but_not_from_the_living(rig, tmp_path):
    address = f"unix:{tmp_path}/e"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(f"{tmp_path}/e")
    async with rig.here(listen=address) as client:
        for wrong, phrase in [
            (address, "already in use"),
            (f"unix:{tmp_path}/config.json", "already in use"),
            (f"unix:{tmp_path}/missing/e", "No such file"),
        ]:
            with refused("setting.invalid", phrase):
                async with encoder_here(rig.encoder, listen=wrong):
                    pass
        await rig.answers(client, VIDEO)
    assert (tmp_path / "config.json").read_text()


async def test_an_encoder_that_is_not_allowed_is_refused_and_never_called(rig):
    calls = []
    async with (
        relay(
            lambda: calls.append(1) or client.addresses["encoder"], lambda data, _: data
        ) as other,
        rig.here() as client,
        await client.encode(request(VIDEO)) as handoff,
        prefill_here(rig.engine, allow_encoder=(client.addresses["encoder"],)) as address,
        AsyncClient(prefill=address) as strict,
    ):
        moved = edit(handoff, "items.0.rows.source.address", other)
        with refused("lease.encoder_not_allowed", other, kind=NotAllowedError):
            await strict.generate(moved).result()
        assert not calls
        await strict.generate(handoff).result()
        await client.generate(moved).result()
        assert calls


@pytest.mark.parametrize(
    ("entries", "allowed", "others"),
    [
        ([], ["127.0.0.2:1", "[::1]:1", "localhost:1", "unix:/a"], ["10.0.0.1:1", "a:1"]),
        ([], [], ["dns:///localhost:1", "ipv4:127.0.0.1:1", "localhost", "unix-abstract:1", ""]),
        (["Encoder"], ["encoder:1", "ENCODER:2"], ["encoder.a:1", "127.0.0.1:1", "unix:/a"]),
        (["encoder:1", "[::1]:1"], ["encoder:1", "[::1]:1"], ["encoder:2", "[::1]:2"]),
        (["10.4.0.0/16", "::1"], ["10.4.9.9:1", "[::1]:2"], ["10.5.0.1:1", "10.4.0.1.a:1"]),
        (["unix:/a"], ["unix:/a", "unix:///a"], ["unix:/b", "unix:/a?b", "unix://b/a"]),
    ],
)
def test_what_each_form_of_entry_allows(monkeypatch, entries, allowed, others):
    monkeypatch.setattr("mmhandoff.rpc.encoder_channels.open_channel", lambda to, *_: to)
    channels = EncoderChannels(entries, None, 0)
    assert [channels(address) for address in allowed] == allowed
    for address in others:
        with refused("lease.encoder_not_allowed"):
            channels(address)


@pytest.mark.parametrize("entry", ["*.internal", "http://encoder", "10.4.0.1/16", "a,b"])
def test_an_entry_that_could_never_match_is_refused_at_start(entry):
    with refused("setting.invalid", entry):
        EncoderChannels([entry], None, 0)


async def test_an_edited_handoff_neither_reads_anothers_rows_nor_poisons_the_cache(qwen, files):
    victim, other = (ask(image(files.picture(seed)), "What is") for seed in (0, 1))
    async with here(qwen.encoder, qwen.new_engine(prefix_cache_bytes=1 << 24)) as client:
        async with await client.encode(victim) as theirs:
            key = theirs.items[0].content_key

        async def try_every_edit():
            async with await client.encode(other) as own:
                claiming = edit(own, "items.0.content_key", key)
                with refused("lease.content_mismatch", kind=InvalidHandoffError):
                    await client.generate(claiming, victim).result()
                with refused("lease.not_found", kind=LeaseLostError):
                    await client.generate(theirs, victim).result()
            zeros = TensorHandle.inline(np.zeros(own.items[0].rows.shape, np.float32))
            forged = replace(theirs, items=[replace(theirs.items[0], rows=zeros)])
            return await client.generate(forged, victim).result()

        before = await try_every_edit()
        answer = await client.chat(victim).result()
        assert differences(answer, qwen.oracle.answer(victim)) == []
        assert answer.usage.cached_tokens == theirs.items[0].runs[0].offset
        after = await try_every_edit()
    assert after.logprobs == pytest.approx(before.logprobs, abs=1e-4)
    assert after.logprobs != pytest.approx(answer.logprobs, abs=1e-2)
