"""What `--help` says of each setting, under its heading. docs/settings.md says more."""

SECTIONS = {
    "Model": {
        "model": "A Hugging Face model name, or a checkpoint's folder.",
        "engine": "The engine that runs the model.",
        "engine_args": "Arguments for the engine: a JSON object, or @FILE that holds one.",
        "device": "Where the model runs: auto, cpu, cuda, cuda:1 or any other torch device.",
        "dtype": "The model's dtype. The encoder and the prefill service must use the same one.",
        "allow_model_type": "Serve this unlisted model type, once `mmhandoff check` has passed.",
        "model_name": "The model name that callers ask for, if it is not the model's own.",
        "compatible_digest": "Also accept handoffs from a model with this digest.",
    },
    "Serving": {
        "listen": "HOST:PORT or unix:PATH to serve on. Port 0 takes a free port.",
        "advertise": "The address at which prefill services reach this encoder, if not --listen.",
        "max_requests": "The most requests in progress at once. More are refused.",
        "max_concurrency": "The most requests sent to the services at once. The others wait.",
        "chunk_tokens": "The most prompt tokens in one step of chunked prefill.",
        "decode_threads": "Threads that decode and resize media. 0 means one a core, from 2 to 8.",
        "batch_patches": "The most patches in a batch of the vision tower. 0 chooses by device.",
        "media_timeout": (
            "The time allowed for one download, for each MiB of an upload, or for another "
            "encoder's next embeddings."
        ),
        "keepalive_seconds": (
            "How often to ping a peer during a call. The peer has twice as long to answer. "
            "0 sends no pings."
        ),
        "drain_seconds": "How long to wait for requests and leases to end after SIGTERM.",
        "metrics_listen": "HOST:PORT on which to serve /metrics and /ready, in plain HTTP.",
        "log_format": "The format of the log on standard error.",
    },
    "Memory": {
        "max_held_bytes": "Memory for all the embeddings that this process holds.",
        "reserve_seconds": "How long a request waits for room within --max-held-bytes.",
        "lease_seconds": "How long a request's embeddings are kept, unless its lease is renewed.",
        "cache_bytes": (
            "How much of --max-held-bytes may cache embeddings. Media files are cached in other "
            "memory, up to half as much. 0 turns both caches off."
        ),
        "max_pixel_bytes": "Memory for decoding, and for pixels that wait for the vision tower.",
        "max_upload_bytes": "Memory for the uploaded and downloaded files of all requests.",
        "prefix_cache_bytes": "Memory on the model's device for the prefix cache. 0 turns it off.",
        "max_body_bytes": "The largest request body.",
        "max_total_body_bytes": "Memory for the bodies of all requests in progress.",
    },
    "Moving embeddings": {
        "transport": "Fetch embeddings by this transport only. auto picks one for each encoder.",
        "inline_bytes": "Send a prompt's embeddings inside its handoff, up to this total size.",
        "shared_memory": "Let readers on this host map the embeddings, with no copy.",
        "shm_dir": "The folder for shared-memory segments.",
        "shm_checksums": "Verify checksums on embeddings in shared memory too.",
        "bulk_listen": "HOST:PORT on which to send embeddings by plain TCP, with no encryption.",
        "nixl": "Move embeddings with NIXL, if the peer has it too. NIXL is not encrypted.",
        "cuda_ipc": (
            "Move embeddings by CUDA IPC, if the peer has this flag too. It has not run on a GPU."
        ),
    },
    "Security": {
        "tls_cert": "A PEM certificate. The service then speaks only TLS.",
        "tls_key": "The PEM key of --tls-cert.",
        "tls_client_ca": "Require callers to show a certificate that this CA has signed.",
        "tls_ca": "Call encoders by TLS, and trust the certificates that this CA has signed.",
        "token_file": "Require callers to send one of this file's lines as a bearer token.",
        "encoder_token_file": "Send encoders this file's first token, not that of --token-file.",
        "api_key": "Require callers to send this key.",
        "allow_encoder": (
            "An encoder that may be called: HOST, HOST:PORT, a network such as 10.4.0.0/16, or "
            "unix:PATH."
        ),
        "allow_media_host": "HOST or HOST:PORT from which media URLs may be downloaded.",
    },
    "Limits on one request": {
        "max_media_bytes": "The total size of its media files.",
        "max_image_pixels": "Pixels in one image or frame, before or after resizing.",
        "max_video_pixels": "Pixels in all the sampled frames of one video.",
        "max_frames": "Frames sampled from one video.",
        "max_audio_seconds": "The length of one audio file.",
        "max_items": "Images, videos and audio files in the prompt.",
        "max_prompt_tokens": "Tokens in the prompt, with its placeholders.",
        "max_runs": "Unbroken runs of media tokens in the prompt, and also its frame groups.",
        "max_tensor_bytes": "The size of the embeddings of one image, video or audio file.",
        "max_extension_bytes": "The total size of the handoff's extensions.",
        "max_extension_depth": "Levels of nesting in one extension of the handoff.",
    },
}
HELP = {name: text for section in SECTIONS.values() for name, text in section.items()}
SECTION_OF = {name: title for title, section in SECTIONS.items() for name in section}
