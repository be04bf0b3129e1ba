import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from dstackd.core.coordination.interface import Unavailable

TIMEOUT_SECONDS = 1.0

# A lock is a hash, {owner, wanted}, so that the mark lives and dies with the lock.
_ACQUIRE = """
local free = true
for _, key in ipairs(KEYS) do
  if redis.call('exists', key) == 1 then
    redis.call('hset', key, 'wanted', 1)
    free = false
  end
end
if not free then return 0 end
for _, key in ipairs(KEYS) do
  redis.call('hset', key, 'owner', ARGV[1])
  redis.call('pexpire', key, ARGV[2])
end
return 1
"""
_RENEW = """
local owned = 0
for _, key in ipairs(KEYS) do
  if redis.call('hget', key, 'owner') == ARGV[1] then owned = owned + redis.call('pexpire', key, ARGV[2]) end
end
return owned
"""
_RELEASE = """
local wanted = 0
for _, key in ipairs(KEYS) do
  if redis.call('hget', key, 'owner') == ARGV[1] then
    wanted = wanted + redis.call('hexists', key, 'wanted')
    redis.call('del', key)
  end
end
return wanted
"""
# A bucket is the time at which it is full again, on Redis's clock: the one that all workers share.
_BOOK_TURN = """
local every, burst, within = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local lapse = burst * every
local time = redis.call('time')
local now = time[1] + time[2] / 1e6
local turn = KEYS[2] and tonumber(redis.call('getdel', KEYS[2]))
if not turn then
  local full_at = math.max(tonumber(redis.call('get', KEYS[1])) or now, now) + every
  turn = full_at - burst * every
  if KEYS[2] or turn - now <= within then
    redis.call('set', KEYS[1], string.format('%.6f', full_at), 'px', math.ceil((full_at - now) * 1000))
  end
end
if KEYS[2] and turn - now > within then
  redis.call('set', KEYS[2], string.format('%.6f', turn), 'px', math.ceil((turn - now + lapse) * 1000))
end
return tostring(math.max(turn - now, 0))
"""


class RedisCoordinator:
    """The `Coordinator` of servers that run as several processes."""

    def __init__(self, url: str) -> None:
        self._redis = Redis.from_url(
            url,
            decode_responses=True,
            socket_timeout=TIMEOUT_SECONDS,
            socket_connect_timeout=TIMEOUT_SECONDS,
            socket_keepalive=True,
            retry=Retry(NoBackoff(), 0),  # Requests wait on these calls, and the sweeps make up for them.
        )

    def ping(self) -> None:
        with _as_unavailable():
            self._redis.ping()

    def acquire(self, keys: Sequence[str], owner: str, ttl: timedelta) -> bool:
        return self._run(_ACQUIRE, keys, owner, ttl) == 1

    def renew(self, keys: Sequence[str], owner: str, ttl: timedelta) -> bool:
        return self._run(_RENEW, keys, owner, ttl) == len(keys)

    def release(self, keys: Sequence[str], owner: str) -> bool:
        return self._run(_RELEASE, keys, owner) > 0

    def raise_flags(self, names: Sequence[str], ttl: timedelta) -> list[bool]:
        with _as_unavailable(), self._redis.pipeline(transaction=False) as pipeline:
            for name in names:
                pipeline.set(f"dstackd:flag:{name}", 1, px=ttl, nx=True)
            return [bool(was_down) for was_down in pipeline.execute()]

    def lower_flag(self, name: str) -> None:
        with _as_unavailable():
            self._redis.delete(f"dstackd:flag:{name}")

    def book_turn(self, key: str, holder: str, *, every: float, burst: int, within: float) -> float:
        names = [f"dstackd:bucket:{key}", *([f"dstackd:turn:{key}:{holder}"] if holder else [])]
        with _as_unavailable():
            wait: Any = self._redis.eval(_BOOK_TURN, len(names), *names, every, burst, within)
        return float(wait)

    def publish(self, channel: str, message: str) -> None:
        with _as_unavailable():
            self._redis.publish(f"dstackd:{channel}", message)

    def subscribe(self, channel: str, deliver: Callable[[str], None]) -> Callable[[], None]:
        subscribed, ended = threading.Event(), threading.Event()
        arguments = (f"dstackd:{channel}", deliver, subscribed, ended)
        threading.Thread(target=self._listen, args=arguments, name=f"listen-{channel}", daemon=True).start()
        subscribed.wait(TIMEOUT_SECONDS)
        return ended.set

    def _listen(
        self, name: str, deliver: Callable[[str], None], subscribed: threading.Event, ended: threading.Event
    ) -> None:
        while not ended.is_set():
            try:
                with self._redis.pubsub() as subscription:
                    subscription.subscribe(name)
                    while not ended.is_set():
                        message = subscription.get_message(timeout=5)
                        if message and message["type"] == "subscribe":
                            subscribed.set()
                        elif message and not ended.is_set():
                            deliver(message["data"])
            except RedisError:
                ended.wait(TIMEOUT_SECONDS)

    def _run(self, script: str, keys: Sequence[str], owner: str, ttl: timedelta = timedelta()) -> int:
        names = [f"dstackd:lock:{key}" for key in keys]
        with _as_unavailable():
            result: Any = self._redis.eval(
                script, len(names), *names, owner, ttl // timedelta(milliseconds=1)
            )
        return int(result)


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except RedisError as error:
        raise Unavailable(str(error)) from error
