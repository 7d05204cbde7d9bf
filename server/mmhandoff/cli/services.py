"""`mmhandoff encoder` and `mmhandoff prefill`."""

from __future__ import annotations

import os
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module

from mmhandoff.cli.terminal import needing
from mmhandoff.server.settings import EncoderSettings, PrefillSettings, ServiceSettings

READY = "listening on "

# Limits that only one of the services enforces.
MEDIA_LIMITS = (
    "max_media_bytes",
    "max_image_pixels",
    "max_video_pixels",
    "max_frames",
    "max_audio_seconds",
)
EXTENSION_LIMITS = ("max_extension_bytes", "max_extension_depth")


def encoder(settings: EncoderSettings) -> None:
    """Serve the vision tower: media in, handoffs out.

    A handoff describes a prompt: its token ids, its positions, and where to fetch the embeddings
    of its media. The encoder keeps the embeddings for a time, which is called a lease.

    Examples:
      mmhandoff encoder --model Qwen/Qwen3-VL-8B-Instruct --max-held-bytes 8GiB
      mmhandoff encoder --config encoder.yaml
    """
    # By default a tower thread spins for milliseconds at each barrier, on the core that the thread
    # it waits for needs while a decoder has the other. OpenMP reads this as torch is imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    _serve("encoder", settings)


def prefill(settings: PrefillSettings) -> None:
    """Serve the language model: handoffs in, tokens out.

    It checks each handoff, fetches the embeddings from the encoder, and generates the answer.

    Examples:
      mmhandoff prefill --model Qwen/Qwen3-VL-8B-Instruct --engine vllm
      mmhandoff prefill --config prefill.yaml
    """
    _serve("prefill", settings)


def _serve(name: str, settings: ServiceSettings) -> None:
    if as_json := settings.log_format == "json":  # a progress bar is not a JSON line
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with needing(settings.engine):
        from mmhandoff.server import backends, host, listening, telemetry

        serve = import_module(f"mmhandoff.server.{name}.service").serve

    telemetry.start_logging(name, as_json)
    listening.try_settings(settings)
    listening.warn_of_exposure(settings)
    with telemetry.exporting_spans(name):
        backend, folder = backends.load(settings)
        settings = replace(settings, model=str(folder))
        try:
            status = host.run(partial(serve, settings, backend), announce)
        finally:
            if close := getattr(backend, "close", None):
                close()
    # An ordinary exit would wait for the model's thread to finish work that nobody will read.
    sys.stderr.flush()
    os._exit(status)


def announce(address: str) -> None:
    """The only line on standard output, so that a script can learn the port."""
    print(f"{READY}{address}", flush=True)
