"""`sglang serve`, with the tokenizer manager that calls the encoder."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from mmhandoff.adapters.sglang.target import engine_args
from mmhandoff.adapters.shared.launch import OWN_TEMPLATE, ServerSettings, flag_of, unfit
from mmhandoff.core.errors import InvalidRequestError

_OTHER_FRONT = "that front end does not use the tokenizer manager that calls the encoder"
# The flags that cannot be honoured, by their names in SGLang's arguments.
_UNFIT = {
    "chat_template": OWN_TEMPLATE,
    "hf_chat_template_name": OWN_TEMPLATE,
    "skip_tokenizer_init": "chats need the tokenizer",
    "allowed_local_media_paths": "a chat may not name a local file",
    "use_ray": _OTHER_FRONT,
    "grpc_mode": _OTHER_FRONT,
}


def serve(words: Sequence[str], settings: ServerSettings) -> None:
    """What `sglang serve` does for a language model, through the hooks that its launcher has."""
    from sglang.srt.plugins import load_plugins

    load_plugins()
    args = with_handoff(words)

    from sglang.srt.entrypoints.http_server import app, launch_server
    from sglang.srt.utils import kill_process_tree
    from sglang.srt.utils.weight_page_cache_prefetch import maybe_start_weight_page_cache_prefetch

    maybe_start_weight_page_cache_prefetch(args)
    args.resolve_once()
    app.router.lifespan_context = partial(_with_responses, app.router.lifespan_context)
    try:
        launch_server(args, init_tokenizer_manager_func=partial(_managers, settings))
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


def with_handoff(words: Sequence[str]) -> Any:
    """Parses the words after `sglang serve`, and adds the arguments that the handoff needs."""
    from sglang.srt.environ import envs
    from sglang.srt.server_args import prepare_server_args

    if words and not words[0].startswith("-"):
        words = ["--model-path", *words]
    args = prepare_server_args(list(words))  # which merges its config file
    for name, reason in _UNFIT.items():
        if getattr(args, name):
            raise unfit(flag_of(name), reason)
    if args.tokenizer_worker_num > 1:
        raise unfit("--tokenizer-worker-num", _OTHER_FRONT)
    if envs.SGLANG_RUST_SERVER.get():
        raise unfit("SGLANG_RUST_SERVER", _OTHER_FRONT)
    if args.tokenizer_path not in (None, args.model_path):
        raise unfit("--tokenizer-path", "the encoder uses the model's own")
    if args.download_dir and not Path(args.model_path).is_dir():
        raise unfit("--download-dir", "set HF_HUB_CACHE instead")
    given = {name: getattr(args, name) for name in args.__struct_fields__}
    model = given.pop("model_path")
    given |= {"served_model_name": args.served_model_name or model, "tokenizer_path": None}
    for name, value in engine_args(model, **given).items():
        setattr(args, name, value)
    return args


def _managers(settings: ServerSettings, server_args: Any, port_args: Any) -> tuple[Any, Any]:
    from sglang.srt.entrypoints.engine import init_tokenizer_manager

    from mmhandoff.adapters.sglang.manager import HandoffManager

    kind = partial(HandoffManager, settings=settings)
    manager, templates = init_tokenizer_manager(server_args, port_args, kind)
    if templates.chat_template_name or templates.jinja_template_content_format != "openai":
        message = "SGLang would not give this model's own chat template the parts of a message"
        raise InvalidRequestError("model.unsupported", message)
    return manager, templates


@asynccontextmanager
async def _with_responses(lifespan: Any, app: Any) -> AsyncIterator[Any]:
    """Replaces the Responses API's handler, for which SGLang has no hook as it has for chats."""
    from mmhandoff.adapters.sglang.chats import HandoffResponses

    async with lifespan(app) as state:
        if stock := getattr(app.state, "openai_serving_responses", None):
            app.state.openai_serving_responses = HandoffResponses(
                stock.tokenizer_manager,
                stock.template_manager,
                enable_prompt_tokens_details=stock.enable_prompt_tokens_details,
                tool_server=stock.tool_server,
            )
        yield state
