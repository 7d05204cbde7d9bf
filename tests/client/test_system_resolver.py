"""Real processes that follow a name through libc, with a hosts file that nss_wrapper puts there."""

import ctypes.util
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests.support.services import ROOT, eventually, free_address

NAME, HOSTS = "encoders.test", ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
CALLER = """
import sys
from mmhandoff.client import Client
from tests.support.synthetic import recipe, request

with Client(encoder=sys.argv[1], prefill=sys.argv[2]) as client:
    for _ in sys.stdin:
        answers = (client.chat(request(recipe(4, seed=seed))).result() for seed in range(40))
        print(*sorted({each.handoff.leases[0].address for each in answers}), flush=True)
"""


def nss_wrapper():
    """The system's, or else installed from conda-forge under build/."""
    if found := ctypes.util.find_library("nss_wrapper"):
        return found
    prefix = ROOT / "build/nss_wrapper"
    if not (library := prefix / "lib/libnss_wrapper.so").exists():
        command = ["micromamba", "create", "--yes", "--prefix", prefix, "--override-channels"]
        subprocess.run([*command, "--channel=conda-forge", "nss_wrapper=1.1.16"], check=True)
    assert library.exists()  # or the name would go to a real resolver
    return str(library)


@pytest.mark.slow
async def test_a_caller_and_prefill_follow_the_pods_of_a_name(rig):
    port, file = free_address().rpartition(":")[2], rig.folder / "hosts"
    wrapped = {"LD_PRELOAD": nss_wrapper(), "NSS_WRAPPER_HOSTS": str(file)}

    def publish(hosts, version):
        (new := file.with_suffix(".new")).write_text("".join(f"{ip} {NAME}\n" for ip in hosts))
        os.utime(new, (version, version))  # it is read again only if its second has changed
        new.replace(file)
        return [f"{ip}:{port}" for ip in hosts]

    def homes():
        print(file=caller.stdin, flush=True)
        line = caller.stdout.readline()
        assert line, "a request failed"
        return line.split()

    with ExitStack() as stack:
        first = publish(HOSTS[:2], 1)
        pods = [stack.enter_context(rig.process("encoder", f"--listen={h}:{port}")) for h in HOSTS]
        prefill = stack.enter_context(rig.process("prefill", f"--allow-encoder={NAME}", **wrapped))
        assert all(pod.address for pod in pods)
        command = [sys.executable, "-c", CALLER, f"{NAME}:{port}", prefill.address]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        caller = subprocess.Popen(command, cwd=ROOT, env=os.environ | wrapped, **pipes)
        stack.enter_context(caller)
        assert homes() == first

        second = publish(HOSTS[1:], 2)
        pods[0].process.kill()
        await eventually(lambda: homes() == second, 120)
