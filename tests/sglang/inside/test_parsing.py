"""Tool calls under the transformers that SGLang pins, whose stream hides a call's closing."""

import json
import time

import pytest
from tokenizers import Tokenizer

from mmhandoff.adapters.models.response import ResponseFormat, find_template
from tests.support import tiny_models

TOOLS = json.dumps([{"type": "function", "function": {"name": "write"}}])


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    folder = tiny_models.build(tmp_path_factory.mktemp("qwen"))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    form = ResponseFormat(find_template(None, "qwen3_vl"), tokenizer, {})
    new = form.parsers(tokenizer.encode("<|im_start|>assistant\n").ids, TOOLS)
    return lambda text: new().push(text, is_last=True)


def written(arguments):
    return f'<tool_call>\n{{"name": "write", "arguments": {arguments}}}\n'


def test_a_call_counts_only_if_it_is_closed(parse):
    call = written("{}")
    parsed = parse(f"{call}</tool_call>{call}</tool_call>{call}")
    assert (parsed.calls, parsed.text) == ([("write", "{}")] * 2, call)


def test_a_long_call_does_not_hold_up_the_service(parse):
    arguments, start = json.dumps({"text": "x = f(1)\n" * 100_000}), time.thread_time()
    assert parse(f"{written(arguments)}</tool_call>").calls == [("write", arguments)]
    assert time.thread_time() - start < 2
