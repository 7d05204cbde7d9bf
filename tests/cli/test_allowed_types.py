import pytest

from mmhandoff.cli import options
from tests.tools.command import mmhandoff


class Started(Exception):
    pass


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("run x", ["encoder", "prefill"]),
        ("serve --listen 127.0.0.1:0", ["encoder", "prefill"]),
        ("encode x -o out", ["encoder"]),
    ],
)
def test_the_flag_reaches_every_service_that_a_command_starts(
    monkeypatch, tmp_path, command, names
):
    def local_services(model, flags):
        raise Started(flags)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(options, "local_services", local_services)
    monkeypatch.setattr("mmhandoff.server.telemetry.start_logging", lambda *_: None)
    with pytest.raises(Started) as caught:
        mmhandoff(*command.split(), "--model=m", "--allow-model-type=new")
    flags = ["--allow-model-type=new", *["--log-format=text"] * command.startswith("serve")]
    assert caught.value.args[0] == dict.fromkeys(names, flags)


def test_the_flag_cannot_change_a_running_service():
    running = "--encoder=127.0.0.1:1", "--prefill=127.0.0.1:1"
    done = mmhandoff("run", "x", *running, "--allow-model-type=new")
    assert (done.status, "--allow-model-type cannot change" in done.words) == (2, True)
