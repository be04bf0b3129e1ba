from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from uuid import UUID, uuid4

import pytest
from django.db import connection
from django.utils import timezone

from dstackd.core.actions.users import add_token, create_user
from dstackd.core.models import GlobalRole, Token, User
from dstackd.core.prepared import prepared


def add_user(name):
    user = create_user(name, global_role=GlobalRole.USER, actor=None)
    add_token(user, actor=None)
    return user


def test_it_is_built_once_and_answers_as_the_orm_does(db, django_assert_num_queries):
    ann, bob = add_user("ann"), add_user("bob")
    builds, now = [], timezone.now()

    def tokens(user_id: UUID, name: str, before: datetime):
        builds.append(name)
        rows = Token.objects.filter(user=user_id, user__name=name, created_at__lte=before)
        return rows.select_related("user")

    def described(rows):
        return [(row.id, row.created_at, row.user.name) for row in rows]

    cases = [(ann.id, "ann", now), (bob.id, "bob", now), (ann.id, "bob", now), (uuid4(), "ann' OR '%s", now)]
    cases.append((ann.id, "ann", now - timedelta(days=1)))
    expected = [described(tokens(*case)) for case in cases]
    assert list(map(len, expected)) == [1, 1, 0, 0, 0]
    builds.clear()

    quick = prepared(tokens)
    with django_assert_num_queries(len(cases)):
        assert [described(quick(*case[:2], before=case[2])) for case in cases] == expected
    assert len(builds) == 1


def test_a_query_that_reads_the_clock_is_refused(db):
    with pytest.raises(TypeError, match="must take its times as arguments"):
        prepared(lambda: Token.objects.unexpired())()


@pytest.mark.django_db(transaction=True)
def test_each_thread_asks_on_its_own_connection_with_its_own_values():
    users = [add_user(f"user-{number}") for number in range(4)]

    @prepared
    def ids_of(name: str):
        return User.objects.filter(name=name).values_list("id", flat=True)

    def ask(user):
        try:
            return {found for _ in range(20) for found in ids_of(user.name)}
        finally:
            connection.close()

    with ThreadPoolExecutor(len(users)) as pool:
        assert list(pool.map(ask, users)) == [{user.id} for user in users]
