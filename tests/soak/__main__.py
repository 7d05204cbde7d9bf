"""`make soak`: mixed requests on a tiny Qwen3-VL, while callers give up and services are struck."""

import asyncio
import json
import logging
import random
import secrets
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import AsyncExitStack
from itertools import count, product
from pathlib import Path

import numpy as np
import torch

from mmhandoff.client import AsyncClient
from mmhandoff.core import MMHandoffError, OverloadedError
from tests.soak import lost_peer
from tests.soak.cases import led_by, requests_and_answers
from tests.soak.fleet import LEASE_SECONDS, Member
from tests.support import tiny_models
from tests.support.chats import Files, ask
from tests.support.oracle import differences
from tests.support.services import scrape

NUM_REQUESTS, NUM_CALLERS, HANG_SECONDS = 2000, 6, 120
MOST_GROWTH = 1.05  # of resident memory, from the second quarter of the run to the last
# What a request may end in, besides its answer. Anything else fails the run.
PASSING = ("UNAVAILABLE", "NOT_FOUND", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
ENCODERS = ("encoder", "first victim encoder", "second victim encoder")
VICTIMS = (*ENCODERS[1:], "victim prefill")
SIGNALS = (signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM)
SHARING = ("assists_total", "items_total", "file_bytes_total", "refusals_total")


async def one_request(client, body, expected, chance):
    body = body | {"cache_salt": str(chance.randrange(40))}
    way = chance.choices(["chat", "stages", "cancel", "late", "broken"], [55, 20, 15, 5, 5])[0]
    if way == "broken":
        body = ask({"type": "video", "video": chance.randbytes(4096)})
    try:
        if way == "stages":
            async with await client.encode(body, early=chance.random() < 0.5) as handoff:
                answer = await client.generate(handoff, body).result()
        else:
            timeout = chance.uniform(0, 0.3) if way == "late" else None
            async with client.chat(body, timeout=timeout) as stream:
                patience = chance.uniform(0, 0.5) if way == "cancel" else None
                answer = await asyncio.wait_for(stream.result(), patience)
    except asyncio.TimeoutError:
        return "cancelled"
    except MMHandoffError as error:
        if isinstance(error, OverloadedError):
            await asyncio.sleep(error.retry_after)
        is_passing = error.code in PASSING or (way, error.rule) == ("broken", "media.undecodable")
        return error.rule if is_passing else f"WRONG: {error}"
    return f"WRONG: {wrong}" if (wrong := differences(answer, expected)) else "right"


async def at_rest(members, clients, cases, long_cases, shm):
    """Every connection is made and every segment mapped, and then all leases have time to end."""
    addresses = [members[name].address for name in ENCODERS]
    for client in clients:
        cold = [(body | {"cache_salt": secrets.token_hex(8)}, answer) for body, answer in cases]
        for lead, (body, answer) in product(addresses, long_cases):
            cold.append((led_by(lead, addresses, body), answer))
        for body, expected in cold:
            assert not (wrong := differences(await client.chat(body).result(), expected)), wrong
    await asyncio.sleep(LEASE_SECONDS + 3)
    holdings = {name: member.holdings() for name, member in members.items()}
    return holdings | {"segments": len(list(shm.glob("mmhandoff-*")))}


async def under_fire(members, clients, cases):
    chance, outcomes, strikes = random.Random(0), Counter(), Counter()
    memory = {name: [] for name in members if "victim" not in name}
    numbers = iter(range(NUM_REQUESTS))

    async def call():
        for number in numbers:
            work = one_request(chance.choice(clients), *chance.choice(cases), chance)
            outcomes[await asyncio.wait_for(work, HANG_SECONDS)] += 1
            if number % 20 == 0:
                for name, samples in memory.items():
                    samples.append(members[name].resident_mib())

    def counts():
        return sum((members[name].counts() for name in ENCODERS), Counter())

    before, callers = counts(), asyncio.gather(*(call() for _ in range(NUM_CALLERS)))
    for turn in count():
        if (await asyncio.wait([callers], timeout=4))[0]:
            break
        name, how = VICTIMS[turn % 3], SIGNALS[(turn + turn // 3) % 3]  # every pair in nine turns
        strikes[f"{how.name} to the {name.split()[-1]}"] += 1
        await members[name].strike(how)
        print(f"{outcomes.total()} requests; {how.name} to the {name}", file=sys.stderr)
    await callers
    left = scrape(members["encoder"].page)["mmhandoff_leases"]
    quarters = {
        name: [round(statistics.median(quarter), 1) for quarter in np.array_split(samples, 4)]
        for name, samples in memory.items()
    }
    found = {"outcomes": dict(outcomes.most_common()), "strikes": strikes}
    rise = sorted((counts() - before).items())
    found["encoders"] = {name: round(n) for name, n in rise if name.startswith(SHARING)}
    return found | {"resident_mib": quarters, "leases_left_to_expire": left}


async def soak(folder, shm):
    model = tiny_models.build(folder / "model")
    cases, long_cases = requests_and_answers(model, Files(folder))
    members = {name: Member("encoder", model, shm) for name in ENCODERS} | {
        "prefill": Member("prefill", model, shm),
        "socket prefill": Member("prefill", model, shm, "--transport=bulk_socket"),
        "victim prefill": Member("prefill", model, shm, "--transport=grpc"),
    }
    async with AsyncExitStack() as stack:
        for member in members.values():
            stack.push(member)
        await asyncio.gather(*(member.ready() for member in members.values()))
        encoders = [members[name].address for name in ENCODERS]
        clients = [
            await stack.enter_async_context(AsyncClient(encoder=encoders, prefill=member.address))
            for name, member in members.items()
            if "prefill" in name
        ]
        report = {"before": await at_rest(members, clients, cases, long_cases, shm)}
        began = time.monotonic()
        report |= await under_fire(members, clients, cases)
        report["seconds"] = round(time.monotonic() - began)
        await asyncio.sleep(5)  # until the SDK and the other encoders try a struck one again
        report["after"] = await at_rest(members, clients, cases, long_cases, shm)
        victim = members["victim prefill"]
        report["freeze_seconds"] = await victim.seconds_to_notice_a_freeze(clients[2].prefill_info)
        lead, peer, report["lost_peer"] = members[ENCODERS[0]], members[ENCODERS[1]], {}
        for how, case in zip((signal.SIGSTOP, signal.SIGKILL), long_cases, strict=True):
            losing = lost_peer.lose(how, lead, peer, encoders, clients[0], case)
            report["lost_peer"][how.name] = await asyncio.wait_for(losing, HANG_SECONDS)
            await asyncio.sleep(6)  # until the lead tries that peer again
    return report


def main():
    torch.set_num_threads(1)
    logging.getLogger("mmhandoff").setLevel(logging.ERROR)
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir="/dev/shm") as shm,
    ):
        report = asyncio.run(soak(Path(folder), Path(shm)))
    counts = Counter(report["encoders"])
    done, borrowed = counts["assists_total:done"], counts["items_total:peer"]
    verdicts = {
        "no wrong answer": not any(name.startswith("WRONG") for name in report["outcomes"]),
        "most are answered": report["outcomes"].get("right", 0) > NUM_REQUESTS / 2,
        "work is shared": min(done, borrowed) > NUM_REQUESTS / 10,
        "files are reused": counts["file_bytes_total:cache"] > 0,
        "some assists fail": counts["assists_total:failed"] > 0,
        "a failed assist is made up for": all(
            each == lost_peer.MADE_UP_FOR for each in report["lost_peer"].values()
        ),
        "no encoder fails within": not any(":internal." in name for name in counts),
        "nothing is left held": report["before"] == report["after"],
        # A cancel that crosses the reply to Encode leaves its leases to expire.
        "leases are released": report["leases_left_to_expire"] <= NUM_CALLERS,
        "memory is flat": all(q[3] <= q[1] * MOST_GROWTH for q in report["resident_mib"].values()),
        "a freeze is noticed in 5 s": report["freeze_seconds"] <= 5,
    }
    print(json.dumps(report | {"verdicts": verdicts}, indent=1))
    return not all(verdicts.values())


if __name__ == "__main__":
    sys.exit(main())
