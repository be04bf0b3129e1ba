from collections.abc import Collection
from datetime import datetime, timedelta
from functools import partial
from uuid import UUID, uuid4

import pytest
from django.db import transaction
from django.utils import timezone

from dstackd.core.actions.projects import create_project
from dstackd.core.actions.users import add_token, create_user
from dstackd.core.models import Allowance, GlobalRole, Token, User
from dstackd.core.prepared import prepared
from tests.core.racing import at_once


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
        return {found for _ in range(20) for found in ids_of(user.name)}

    assert at_once([partial(ask, user) for user in users]) == [{user.id} for user in users]


@pytest.mark.parametrize("count", [0, 1, 3])
def test_any_number_of_ids_fills_one_blank(db, count):
    ids = [add_user(f"user-{number}").id for number in range(4)][:count]

    @prepared
    def tokens(user_ids: Collection[UUID]):
        return Token.objects.filter(user__in=user_ids).values_list("user_id", "name", named=True)

    assert sorted(row.user_id for row in tokens(ids)) == sorted(ids)


def test_json_and_absent_relations_come_as_from_the_orm(db):
    ann = add_user("ann")
    project = create_project("ours", owner=ann, actor=None)
    limits = {"H100": 2**70, "é\n": 0.1}
    Allowance.objects.bulk_create(Allowance(project=project, user=it, max_gpus=limits) for it in (ann, None))

    def allowances(project_id: UUID):
        return Allowance.objects.filter(project=project_id).select_related("user").order_by("id")

    for rows in (allowances(project.id), prepared(allowances)(project.id)):
        assert [(row.user, row.max_gpus) for row in rows] == [(ann, limits), (None, limits)]


@pytest.mark.django_db(transaction=True)
def test_a_lock_is_refused_outside_of_a_transaction_also_once_it_is_built():
    lock = prepared(lambda: User.objects.select_for_update())
    with transaction.atomic():
        assert lock() == []
    with pytest.raises(transaction.TransactionManagementError):
        lock()
