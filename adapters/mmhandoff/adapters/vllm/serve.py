"""`vllm serve`, with the arguments that turn on the renderer, the plug-in and the connector."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mmhandoff.adapters.shared.launch import OWN_TEMPLATE, ServerSettings, flag_of, unfit
from mmhandoff.adapters.vllm.plugin import TOKENIZER_MODE
from mmhandoff.adapters.vllm.target import without_tower
from mmhandoff.core.errors import InvalidRequestError

MIDDLEWARE = f"{__package__}.middleware.HandoffMiddleware"

_TAKES_FEATURES = "its routes take rendered media from any caller, and decode media here"
_NO_RENDERER = "that front end does not use the renderer that calls the encoder"
# The flags that cannot be honoured, by their names in vLLM's arguments.
_UNFIT = {
    "chat_template": OWN_TEMPLATE,
    "media_io_kwargs": "it is for vLLM's decoder; give the encoder --mm-processor-kwargs",
    "allowed_local_media_path": "an HTTP caller may not name a local file",
    "enable_tower_connector_lora": "the vision tower runs in the encoder, with no adapter",
    "skip_tokenizer_init": "chats need the tokenizer",
    "enable_scale_out": _TAKES_FEATURES,
    "tokens_only": _TAKES_FEATURES,
    "grpc": _NO_RENDERER,
}
# vLLM would ignore these flags, since the model is downloaded before it starts.
_FOR_DOWNLOADS = {"download_dir": "set HF_HUB_CACHE instead", "hf_token": "set HF_TOKEN instead"}


def serve(words: Sequence[str], settings: ServerSettings) -> None:
    """What `vllm`'s own entry point does, but with changes to the arguments once they are parsed.

    By then vLLM has merged its config file, and its dotted and abbreviated flags.
    """
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args

    cli_env_setup()
    args = with_handoff(words, settings)
    configure_logging_from_args(args)
    ServeSubcommand().validate(args)
    ServeSubcommand.cmd(args)


def parsers() -> tuple[Any, Any]:
    """The parsers of `vllm` and of `vllm serve`."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="vllm")
    return parser, ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))


def with_handoff(words: Sequence[str], settings: ServerSettings) -> Namespace:
    """Parses the words after `vllm serve`, and adds the arguments that the handoff needs."""
    from vllm import AsyncEngineArgs, envs

    parser, flags = parsers()
    try:
        args: Namespace = parser.parse_args(["serve", *words])
    except (ValueError, OSError) as error:  # about --config
        raise InvalidRequestError("setting.invalid", f"vLLM: {error}") from None
    given = {
        name: value
        for name, value in vars(args).items()
        if name in AsyncEngineArgs.__dataclass_fields__ and value != flags.get_default(name)
    }
    in_config = given.pop("model", None)
    if not (model := args.model_tag or in_config):
        raise InvalidRequestError("setting.invalid", "name a model, as for vllm serve")
    args.model = model
    refuse_unfit_flags(args)
    if "ec_transfer_config" in given:
        raise unfit("--ec-transfer-config", "vLLM has one EC connector, and the handoff needs it")
    if args.tokenizer_mode not in ("auto", "hf", TOKENIZER_MODE):
        raise unfit("--tokenizer-mode", "it is how vLLM chooses mmhandoff's renderer")
    if envs.VLLM_USE_RUST_FRONTEND:
        raise unfit("VLLM_USE_RUST_FRONTEND", _NO_RENDERER)
    if envs.VLLM_PLUGINS is not None and "mmhandoff" not in envs.VLLM_PLUGINS:
        raise unfit("VLLM_PLUGINS", "it does not list mmhandoff")
    for name, instead in _FOR_DOWNLOADS.items():
        if name in given and not Path(model).is_dir():
            raise unfit(flag_of(name), instead)

    vars(args).update(without_tower(model, **given))
    defaults = asdict(ServerSettings())
    args.ec_transfer_config.ec_connector_extra_config = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in asdict(settings).items()
        if value != defaults[name]
    }
    args.model_tag, args.tokenizer = args.model, None  # the folder, where the identity is read
    args.served_model_name = args.served_model_name or [model]
    args.tokenizer_mode = TOKENIZER_MODE
    # Ours goes first, which is innermost, so it sees a body after the operator's own middleware.
    args.middleware = [MIDDLEWARE, *(name for name in args.middleware if name != MIDDLEWARE)]
    return args


def refuse_unfit_flags(args: Namespace) -> None:
    """The middleware calls this too, for a server that was started as plain `vllm serve`."""
    for name, reason in _UNFIT.items():
        if getattr(args, name):
            raise unfit(flag_of(name), reason)
    if args.chat_template_content_format == "string":
        reason = "the encoder gives the template a list of parts"
        raise unfit("--chat-template-content-format string", reason)
    if args.tokenizer and os.path.normpath(args.tokenizer) != os.path.normpath(args.model):
        raise unfit("--tokenizer", "the encoder uses the model's own")
    if args.runner not in ("auto", "generate") or args.convert not in ("auto", "none"):
        raise unfit("--runner or --convert", "the pooling routes decode media here")
