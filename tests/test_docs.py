"""The examples in the manual run as they are written."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.support.services import ROOT


@pytest.mark.parametrize(
    ("page", "printed"),
    [("README.md", []), ("docs/sdk.md", ["[0.5, 9.5]", "mrope.length_mismatch"])],
)
def test_the_examples_run(qwen_services, files, tmp_path, page, printed):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    code = code.replace("127.0.0.1:50051", qwen_services["encoder"])
    code = code.replace("127.0.0.1:50052", qwen_services["prefill"])
    shutil.copy(files.clip(), tmp_path / "my.mp4")
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    assert done.stdout
    assert all(text.encode() in done.stdout for text in printed)


def test_every_source_file_that_the_manual_names_exists():
    pattern = r"`((?:core|rpc|transport|client|adapters|server|diagnostics|cli)/[\w/]+\.py)`"
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    named = set(re.findall(pattern, pages))
    assert len(named) > 10
    assert [
        name for name in named if not any([*ROOT.glob(name), *ROOT.glob(f"*/mmhandoff/{name}")])
    ] == []


def test_every_link_leads_to_a_page_and_a_heading():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#:]+)#?([^):]*)\)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                text = (page.parent / target).read_text().lower().replace(" ", "-")
                assert f"#-{anchor}\n" in text, f"{page.name}: {anchor}"
