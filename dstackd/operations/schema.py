"""Which migrations a database has, and the tables that they make."""

from collections.abc import Collection
from typing import Any

from django.apps import apps
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor
from django.db.migrations.loader import MigrationLoader
from django.db.models import Model

Migration = tuple[str, str]  # An app's label and a name.


def applied_migrations(database: BaseDatabaseWrapper) -> list[Migration]:
    """Those that this release knows."""
    loader = MigrationLoader(database)
    return sorted(set(loader.applied_migrations) & set(loader.graph.nodes))


def newer_migrations(loader: MigrationLoader) -> list[Migration]:
    """Applied by a later release of dstackd. One of a library's does no harm."""
    libraries = {app.label for app in apps.get_app_configs() if app.name.startswith("django")}
    unknown = set(loader.applied_migrations) - set(loader.disk_migrations)
    return sorted(key for key in unknown if key[0] not in libraries)


def unknown_among(migrations: Collection[Migration]) -> list[Migration]:
    return sorted(set(migrations) - set(MigrationLoader(None).graph.nodes))


def tables_after(migrations: Collection[Migration]) -> dict[str, type[Model]]:
    """By their names: the models as they were then, whatever they are in this release."""
    state = MigrationLoader(None).project_state(list(migrations))
    return _by_table(state.apps)


def current_tables() -> dict[str, type[Model]]:
    return _by_table(apps)


def create_tables(database: BaseDatabaseWrapper, migrations: Collection[Migration]) -> None:
    """Unlike `migrate`, it adds no content types and permissions: a backup brings its own."""
    executor = MigrationExecutor(database)
    everything = executor.migration_plan(executor.loader.graph.leaf_nodes())
    plan = [step for step in everything if (step[0].app_label, step[0].name) in migrations]
    executor.migrate(list(migrations), plan=plan)


def _by_table(registry: Any) -> dict[str, type[Model]]:
    models = registry.get_models(include_auto_created=True)
    return {it._meta.db_table: it for it in models if it._meta.managed and not it._meta.proxy}
