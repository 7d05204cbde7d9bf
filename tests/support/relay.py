"""A TCP relay on loopback that damages what the server sends, or is slow."""

import asyncio
from contextlib import asynccontextmanager, suppress


@asynccontextmanager
async def relay(target, damage=lambda data, _: data, bytes_per_second=None, upstream=len):
    """`damage(data, bytes_before)` gives what to pass on, or None to cut the connection.

    `target` is called for each connection, since the server may need the relay's address first.
    `upstream` is shown what the client sends.
    """
    writers, step = [], 1 << (12 if bytes_per_second else 16)

    async def pump(reader, writer, change):
        sent = 0
        with suppress(OSError):
            while (data := await reader.read(step)) and (out := change(data, sent)) is not None:
                sent += len(data)
                if bytes_per_second:
                    await asyncio.sleep(len(data) / bytes_per_second)
                writer.write(out)
                await writer.drain()
        writer.close()

    def show(data, _):
        upstream(data)
        return data

    async def serve(from_client, to_client):
        host, port = target().rsplit(":", 1)
        from_server, to_server = await asyncio.open_connection(host, int(port))
        writers.extend([to_client, to_server])
        await asyncio.gather(
            pump(from_client, to_server, show), pump(from_server, to_client, damage)
        )

    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for writer in writers:
            writer.close()
