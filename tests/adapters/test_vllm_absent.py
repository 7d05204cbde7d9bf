"""What the vLLM adapter does before, or without, the engine. tests/vllm has the rest."""

import os
import subprocess
import sys
from unittest.mock import patch

from mmhandoff.adapters.shared.launch import set_defaults
from mmhandoff.adapters.vllm.engine import ENVIRONMENT
from mmhandoff.server import backends
from mmhandoff.server.settings import PrefillSettings
from tests.support.refusals import refused


def test_importing_the_adapter_loads_no_engine_and_no_torch():
    code = "import sys, mmhandoff.adapters.vllm.engine; print({'torch', 'vllm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_missing_engine_names_its_extra(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    settings = PrefillSettings(model=str(tmp_path), listen="127.0.0.1:0", engine="vllm")
    with (
        patch.dict(os.environ),
        patch.dict(sys.modules, vllm=None),
        refused("extra.missing", "install mmhandoff[vllm]"),
    ):
        backends.load(settings)


def test_vllm_is_kept_on_loopback_and_silent_by_default():
    with patch.dict(os.environ, clear=True):
        set_defaults(ENVIRONMENT)
        assert os.environ["VLLM_HOST_IP"] == "127.0.0.1"
        assert os.environ["GLOO_SOCKET_IFNAME"] == "lo"
        assert os.environ["VLLM_NO_USAGE_STATS"] == os.environ["DO_NOT_TRACK"] == "1"


def test_an_operators_choice_is_not_undone_by_a_related_default():
    with patch.dict(os.environ, clear=True, VLLM_HOST_IP="127.0.0.2", VLLM_NO_USAGE_STATS="0"):
        set_defaults(ENVIRONMENT)
        assert os.environ["VLLM_HOST_IP"] == "127.0.0.2"
        assert not {"GLOO_SOCKET_IFNAME", "DO_NOT_TRACK"} & os.environ.keys()
