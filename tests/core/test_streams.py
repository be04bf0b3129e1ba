import asyncio

import asyncssh

from dstackd.core.streams import copy

MIB = 2**20
TOTAL = 48 * MIB


class Open(asyncssh.SSHServer):
    def begin_auth(self, username):
        return False


class SlowSink:
    """Notes how far the sender has got ahead of it."""

    def __init__(self):
        self.sent = self.taken = self.lead = 0

    def write(self, data):
        self.taken += len(data)

    async def drain(self):
        for _ in range(300):  # Turns of the loop, in which the sender does all that it may.
            await asyncio.sleep(0)
        self.lead = max(self.lead, self.sent - self.taken)

    def write_eof(self):
        pass


def test_a_slow_reader_holds_back_a_sender_over_ssh():
    sink = SlowSink()

    async def flood(process):
        while sink.sent < TOTAL:
            process.stdout.write(bytes(MIB))
            sink.sent += MIB
            await process.stdout.drain()
        process.exit(0)

    async def main():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        options = {
            "server_factory": Open,
            "server_host_keys": keys,
            "process_factory": flood,
            "encoding": None,
        }
        alone = {"known_hosts": None, "client_keys": None, "config": None, "agent_path": None}
        async with (
            asyncssh.listen("127.0.0.1", 0, **options) as server,
            asyncssh.connect("127.0.0.1", server.get_port(), **alone) as connection,
        ):
            _, output, _ = await connection.open_session(encoding=None)
            await copy(output, sink)

    asyncio.run(main())
    assert sink.taken == TOTAL
    assert sink.lead < 10 * MIB
