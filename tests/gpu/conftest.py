import pytest

from tests.gpu import machine, table
from tests.support.cuda import build_stand_in

# It takes a published model and a package that this command never assumes.
_TRTLLM = "TensorRT-LLM's own engine", "", table.NOT_RUN, "see tests/trtllm/test_parity.py"


@pytest.fixture
def device():
    return machine.DEVICE


@pytest.fixture
def gpu(device):
    """For a test that has nothing to run on a CPU."""
    if device != "cuda":
        pytest.skip("it needs a GPU")


@pytest.fixture
def driver(device, tmp_path):
    """What another process needs in its environment to have a driver: the real one, if any."""
    return {} if device == "cuda" else build_stand_in(tmp_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    words, bracket, case = item.name.removeprefix("test_").partition("[")
    words = words.replace("_", " ").replace("cuda ipc", "CUDA IPC").replace(" mib", " MiB")
    name = f"{words} {bracket}{case}".strip()
    ran_on = machine.ran_on("driver" in item.fixturenames)
    note = dict(item.user_properties).get("note", "")
    if report.skipped:  # on a GPU, nothing may be
        result = table.FAILED if machine.DEVICE == "cuda" else table.NOT_RUN
        table.add(table.Row(name, "", result, str(call.excinfo.value)))
    elif report.failed:
        table.add(table.Row(name, ran_on, table.FAILED, note or call.excinfo.typename))
    elif report.when == "call":
        table.add(table.Row(name, ran_on, table.PASSED, note))
    return report


def pytest_sessionfinish():
    table.add(table.Row(*_TRTLLM))
