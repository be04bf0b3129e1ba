from django.apps import apps
from django.db import connection


def everything_stored():
    """Every row of every table, as text."""
    tables = [model._meta.db_table for model in apps.get_models()]
    with connection.cursor() as cursor:
        cursor.execute(" UNION ALL ".join(f'SELECT row::text FROM "{table}" row' for table in tables))
        return "\n".join(sorted(text for (text,) in cursor.fetchall()))
