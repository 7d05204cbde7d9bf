"""The real services around the synthetic back ends."""

import os

from mmhandoff.adapters.interface import Backend
from mmhandoff.core import Limits
from tests.support import services, synthetic

TRANSPORTS = ["shared_memory", "nixl", "bulk_socket", "grpc"]


class Rig:
    def __init__(self, folder, width=512, dtype="bfloat16", encoder=synthetic.Encoder):
        self.folder = synthetic.install(folder, width, dtype)
        backend = Backend(name="", folder=folder, limits=Limits(), chunk_tokens=64)
        self.encoder, self.engine = encoder(backend), synthetic.Engine(backend)

    def here(self, transport="auto", prefill=(), **encoder):
        if transport == "nixl":
            encoder = {"nixl": True, "max_held_bytes": 256 << 20} | encoder
        return services.here(
            self.encoder,
            self.engine,
            {"shm_dir": self.folder, "bulk_listen": "127.0.0.1:0"} | encoder,
            {"shm_dir": self.folder, "transport": transport} | dict(prefill),
        )

    def process(self, kind, *flags, **options):
        flags = ["--engine=synthetic", *flags]
        if kind == "encoder":
            flags = ["--inline-bytes=0", "--bulk-listen=127.0.0.1:0", *flags]
        path = f"{self.folder}:{services.ROOT}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
        return services.service(kind, self.folder, *flags, PYTHONPATH=path, **options)

    def expected(self, *recipes):
        return synthetic.expected_tokens(self.encoder.model, *recipes)

    async def answers(self, client, *recipes):
        """Asserts that every byte arrived."""
        answer = await client.chat(synthetic.request(*recipes)).result()
        assert answer.token_ids == self.expected(*recipes)
        return answer
