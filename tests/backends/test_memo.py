from contextlib import suppress
from datetime import timedelta

from backends.memo import Memo


def test_a_memo_keeps_neither_a_failure_nor_an_old_value():
    lasting, fleeting = Memo(timedelta(hours=1)), Memo(timedelta())
    with suppress(ZeroDivisionError):
        lasting.get("key", lambda: 1 / 0)
    assert [lasting.get("key", lambda: 1), lasting.get("key", lambda: 2)] == [1, 1]
    assert [fleeting.get("key", lambda: 1), fleeting.get("key", lambda: 2)] == [1, 2]
