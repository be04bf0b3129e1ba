import datetime
import uuid

import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("backends", "0001_clouds"),
        ("core", "0003_services"),
        ("fleets", "0002_clouds"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Gateway",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                ("version", models.PositiveIntegerField(default=0, editable=False)),
                ("spec", models.JSONField()),
                ("region", models.CharField(max_length=64)),
                ("is_default", models.BooleanField(default=False, verbose_name="default")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("submitted", "submitted"),
                            ("provisioning", "provisioning"),
                            ("running", "running"),
                            ("failed", "failed"),
                        ],
                        default="submitted",
                        max_length=16,
                    ),
                ),
                ("status_message", models.TextField(blank=True)),
                ("is_deleting", models.BooleanField(default=False)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("deleted_at", models.DateTimeField(null=True)),
                (
                    "address",
                    models.CharField(
                        blank=True, help_text="What its domain must resolve to.", max_length=255
                    ),
                ),
                ("former_address", models.CharField(blank=True, max_length=255)),
                (
                    "serving_id",
                    models.UUIDField(help_text="The latest instance that was set up whole.", null=True),
                ),
                (
                    "set_up_for",
                    models.DurationField(
                        default=datetime.timedelta, help_text="So far, on an instance that is not."
                    ),
                ),
                ("due_at", models.DateTimeField(null=True)),
                ("checked_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "reported_at",
                    models.DateTimeField(help_text="When its keeper's counts last arrived.", null=True),
                ),
                (
                    "generation",
                    models.PositiveBigIntegerField(default=0, help_text="Of the latest plan for its keeper."),
                ),
            ],
        ),
        migrations.CreateModel(
            name="RequestCount",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("owner_id", models.UUIDField()),
                ("counted_at", models.DateTimeField()),
                ("count", models.PositiveIntegerField()),
            ],
        ),
        migrations.CreateModel(
            name="Site",
            fields=[
                ("id", models.UUIDField(editable=False, primary_key=True, serialize=False)),
                ("name", models.CharField(max_length=200)),
                ("domain", models.CharField(max_length=255)),
                ("https", models.BooleanField(verbose_name="HTTPS")),
                ("auth", models.BooleanField()),
                ("rate_limits", models.JSONField()),
                ("model", models.JSONField(null=True)),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "can_wake",
                    models.BooleanField(
                        default=True, help_text="Whether a request is to wait for a replica."
                    ),
                ),
                (
                    "why_unready",
                    models.TextField(blank=True, help_text="What a request that finds no replica is told."),
                ),
                ("was_ready", models.BooleanField(default=False)),
                ("problem", models.TextField(blank=True)),
            ],
        ),
        migrations.CreateModel(
            name="Upstream",
            fields=[
                (
                    "allocation",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="fleets.allocation",
                    ),
                ),
                ("owner_id", models.UUIDField(db_index=True)),
                ("is_wanted", models.BooleanField(default=True)),
                (
                    "encrypted_key",
                    models.TextField(blank=True, help_text="Committed before any host is told of it."),
                ),
                (
                    "hops",
                    models.JSONField(help_text="The way to it, once every hop accepts the key.", null=True),
                ),
                ("is_serving", models.BooleanField(default=False)),
                ("has_left", models.BooleanField(default=False)),
                ("problem", models.TextField(blank=True)),
                ("failing_for", models.DurationField(default=datetime.timedelta)),
                ("has_failed", models.BooleanField(default=False)),
                (
                    "retry_at",
                    models.DateTimeField(
                        help_text="For taking the key off a host that did not answer.", null=True
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="allocation",
            name="is_on_host_network",
            field=models.BooleanField(default=False, help_text="Then that port is the host's too."),
        ),
        migrations.AddField(
            model_name="allocation",
            name="port",
            field=models.PositiveIntegerField(
                help_text="Where the workload serves, as it sees it.", null=True
            ),
        ),
        migrations.AddField(
            model_name="volume",
            name="disk_kind",
            field=models.CharField(
                blank=True, help_text="Not every machine takes every kind.", max_length=64
            ),
        ),
        migrations.AlterField(
            model_name="fleet",
            name="kind",
            field=models.CharField(
                choices=[("local", "Local"), ("ssh", "SSH"), ("cloud", "Cloud"), ("gateway", "Gateway")],
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="orphan",
            name="kind",
            field=models.CharField(
                choices=[
                    ("machine", "machine"),
                    ("address", "address"),
                    ("volume", "volume"),
                    ("balancer", "balancer"),
                ],
                max_length=16,
            ),
        ),
        migrations.AddConstraint(
            model_name="allocation",
            constraint=models.UniqueConstraint(
                condition=models.Q(
                    ("is_on_host_network", True), ("port__isnull", False), ("released_at", None)
                ),
                fields=("instance", "port"),
                name="one_owner_per_port",
            ),
        ),
        migrations.AddField(
            model_name="gateway",
            name="account",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="gateways",
                to="backends.account",
                verbose_name="backend",
            ),
        ),
        migrations.AddField(
            model_name="gateway",
            name="fleet",
            field=models.OneToOneField(
                help_text="Hidden. It has the gateway's machine.",
                on_delete=django.db.models.deletion.PROTECT,
                to="fleets.fleet",
            ),
        ),
        migrations.AddField(
            model_name="gateway",
            name="project",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="gateways", to="core.project"
            ),
        ),
        migrations.AddField(
            model_name="gateway",
            name="user",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.AddIndex(
            model_name="requestcount",
            index=models.Index(fields=["owner_id", "counted_at"], name="requests_by_owner"),
        ),
        migrations.AddField(
            model_name="site",
            name="gateway",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="sites", to="fleets.gateway"
            ),
        ),
        migrations.AddField(
            model_name="upstream",
            name="gateway",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="upstreams", to="fleets.gateway"
            ),
        ),
        migrations.AddIndex(
            model_name="gateway",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="gateways_due"
            ),
        ),
        migrations.AddConstraint(
            model_name="gateway",
            constraint=models.UniqueConstraint(
                condition=models.Q(("deleted_at", None)),
                fields=("project", "name"),
                name="one_gateway_per_name",
            ),
        ),
        migrations.AddConstraint(
            model_name="site",
            constraint=models.UniqueConstraint(fields=("gateway", "name"), name="one_site_per_name"),
        ),
    ]
