"""The two commands: their settings, what they open, and what they say of mistakes."""

import json
import re
import shutil
import socket
import subprocess
import sys

import psutil
from blake3 import blake3

from mmhandoff.adapters.dynamo.prompt import CARD
from tests.dynamo.deployment import ENDLESS, QUICK
from tests.support import certificates
from tests.support.services import MMHANDOFF, ROOT, eventually


def hosts_of(worker):
    sockets = psutil.Process(worker.pid).net_connections()
    return {each.laddr.ip for each in sockets if each.status in ("LISTEN", "NONE")}


async def test_workers_listen_on_loopback_or_where_they_are_told(site):
    for name in ("a", "prefill"):
        site.start_sidecar(name)
    site.start_worker("a", MMHANDOFF_HOST="127.0.0.2")
    site.start_worker("prefill")
    await site.until_it_answers()
    await site.answers()
    assert hosts_of(site.workers["prefill"]) == {"127.0.0.1"}
    assert hosts_of(site.workers["a"]) == {"127.0.0.2"}
    # The front end gets the card from the worker, and not from a path that both must have.
    for card in site.cards():
        paths = re.findall(r'"path": "(.*?)"', json.dumps(card))
        assert len(paths) >= 4
        assert all(path.startswith("http://127.") for path in paths)


async def test_workers_installed_in_different_folders_serve_together(site, tmp_path):
    elsewhere = shutil.copytree(ROOT / "adapters", tmp_path / "elsewhere")
    await site.start("a")
    site.start_sidecar("b")
    site.start_worker("b", PYTHONPATH=str(elsewhere))
    await site.until_it_answers()

    async def is_used():
        task, name = await site.begin(site.chat(ENDLESS))
        task.cancel()
        return name == "b"

    await eventually(is_used)


async def test_generate_workers_whose_cards_differ_serve_together(site, cluster):
    await site.start("a")
    flags = f"--prefill={site.sidecars['prefill'].address}", f"--model-name={site.model}"

    async def is_answered(with_parser):
        details = (await site.chat(QUICK)).usage.completion_tokens_details
        return (details is not None) == with_parser  # a parser counts the tokens of reasoning

    with cluster.worker("generate", *flags, "--dyn-reasoning-parser=qwen3") as other:
        await other.says("serving")
        await eventually(lambda: is_answered(True))
        await eventually(lambda: is_answered(False))


def test_encode_workers_keep_the_card_that_0_1_0_registers():
    content = b"".join(file.read_bytes() for file in sorted(CARD.iterdir()))
    assert blake3(content).hexdigest(8) == "0c400354baf945d9"


async def test_workers_follow_dynamos_namespace_unless_they_are_given_one(site):
    operators = {"DYN_NAMESPACE": "shop", "DYN_NAMESPACE_WORKER_SUFFIX": "v2"}
    site.start_sidecar("a")
    for name in "bcd":
        site.sidecars[name] = site.sidecars["a"]
    site.start_worker("a", "--namespace=dynamo", **operators)
    site.start_worker("b", MMHANDOFF_NAMESPACE="ours", **operators)
    site.start_worker("c", DYN_NAMESPACE="shop")
    site.start_worker("d", **operators)
    site.start_sidecar("prefill")
    site.start_worker("prefill", **operators)
    await site.until_it_answers()
    namespaces = sorted(card["namespace"] for card in site.cards())
    assert namespaces == ["dynamo", "ours", "shop", "shop-v2", "shop-v2"]


async def test_workers_reach_sidecars_by_mutual_tls_and_a_token(site, cluster, tmp_path):
    own = certificates.issue(tmp_path, "own")
    (token := tmp_path / "token").write_text("right\n")
    shared = [f"--tls-cert={own.cert}", f"--tls-key={own.key}", f"--token-file={token}"]
    serving, calling = [*shared, f"--tls-client-ca={own.ca}"], [*shared, f"--tls-ca={own.ca}"]
    await site.start("a", encoder=serving, prefill=[*serving, calling[-1]], worker=calling)
    await site.answers()

    (wrong := tmp_path / "wrong").write_text("wrong\n")
    site.start_worker("a", *calling, f"--token-file={wrong}")
    assert site.workers["a"].wait(60) == 1
    [line] = site.workers["a"].log.splitlines()
    assert "token" in line


async def test_a_worker_waits_for_its_sidecar_and_takes_the_models_name_from_it(cluster, rig):
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with cluster.worker("encode", MMHANDOFF_ENCODER=address) as worker:
            await worker.says("waiting for the sidecar")
            with rig.process("encoder", f"--listen={address}"):
                await worker.says(f"serving {rig.encoder.model.name}\n")


async def test_a_mistake_is_one_line(cluster, rig):
    with rig.process("encoder") as sidecar:
        encode = ["encode", f"--encoder={sidecar.address}"]
        for words, environment, rule in [
            (["generate", f"--prefill={sidecar.address}"], {}, "rpc.unimplemented"),
            (["generate", "--dyn-tool-call-parser=hermez"], {}, "is not one of"),
            (encode, {"DYN_DISCOVERY_BACKEND": "nothing"}, "dynamo.failed"),
            ([*encode, "--namespace=a.b"], {}, "dynamo.failed"),
            ([*encode, "--host=0.0.0.0"], {}, "setting.invalid"),
            ([*encode, "--host=a name"], {}, "setting.invalid"),
            ([*encode, "--tls-cert=only"], {}, "setting.invalid"),
        ]:
            with cluster.worker(*words, **environment) as worker:
                assert worker.wait(60) == 1
                assert rule in worker.log.splitlines()[-1]
                assert "Traceback" not in worker.log


def test_the_manual_installs_what_these_tests_run_on():
    manual, here = (ROOT / "docs/dynamo.md").read_text(), ROOT / "tests/dynamo"
    recipe = re.search(r"```sh\n(.*?)```", manual, re.S)[1]
    needed = re.findall(r"^\w.*", (here / "requirements.txt").read_text(), re.M)
    assert set(needed) - set(recipe.split()) == {"openai"}
    assert re.search(r"--no-deps ai-dynamo==\S+", (here / "targets.mk").read_text())[0] in recipe


def test_without_the_extra_the_commands_name_it():
    for role in ("encode", "generate"):  # this script belongs to .venv, which has no Dynamo
        done = subprocess.run([MMHANDOFF, "dynamo", role], capture_output=True, text=True)
        [line] = done.stderr.splitlines()
        assert (done.returncode, "install mmhandoff[dynamo]" in line) == (1, True)


def test_the_workers_import_nothing_from_the_other_extras():
    code = "import sys, mmhandoff.cli.main, mmhandoff.adapters.dynamo.host; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "dynamo.llm" in loaded
    assert not loaded & {"torch", "transformers", "tokenizers", "huggingface_hub", "av", "aiohttp"}
