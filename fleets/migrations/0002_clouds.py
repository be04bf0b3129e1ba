import datetime
import uuid

import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("backends", "0001_clouds"),
        ("core", "0002_clouds"),
        ("fleets", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Volume",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                ("version", models.PositiveIntegerField(default=0, editable=False)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("submitted", "submitted"),
                            ("provisioning", "provisioning"),
                            ("active", "active"),
                            ("failed", "failed"),
                        ],
                        default="submitted",
                        max_length=16,
                    ),
                ),
                (
                    "status_message",
                    models.TextField(blank=True, help_text="Why it failed, or what holds it up."),
                ),
                ("spec", models.JSONField()),
                (
                    "is_external",
                    models.BooleanField(
                        default=False, help_text="Its disk is never deleted.", verbose_name="registered"
                    ),
                ),
                ("is_deleting", models.BooleanField(default=False, verbose_name="being deleted")),
                ("was_used", models.BooleanField(default=False, help_text="A job has run with it.")),
                ("region", models.CharField(max_length=64)),
                (
                    "zone",
                    models.CharField(
                        blank=True, help_text="Set before its disk is asked for.", max_length=64
                    ),
                ),
                ("disk_id", models.CharField(blank=True, max_length=255)),
                ("size_gb", models.PositiveIntegerField(null=True, verbose_name="size in GB")),
                ("price", models.FloatField(help_text="In dollars an hour.", null=True)),
                (
                    "machine_id",
                    models.CharField(
                        blank=True, help_text="The last that it was asked onto.", max_length=255
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("processed_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "idle_since",
                    models.DateTimeField(help_text="Or, if it is being deleted, since when.", null=True),
                ),
                ("deleted_at", models.DateTimeField(null=True)),
                ("due_at", models.DateTimeField(null=True)),
                (
                    "unsettled_until",
                    models.DateTimeField(
                        help_text="Until then, a call to create or attach it may still show its effect.",
                        null=True,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Audit",
            fields=[
                (
                    "account",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="audit",
                        serialize=False,
                        to="backends.account",
                    ),
                ),
                ("tried_at", models.DateTimeField(null=True)),
                ("whole_at", models.DateTimeField(help_text="When every region last answered.", null=True)),
                ("error", models.TextField(blank=True)),
                ("missing_volume_ids", models.JSONField(default=list)),
            ],
        ),
        migrations.CreateModel(
            name="Launch",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("offer_data", models.JSONField(verbose_name="offer")),
                ("ticket_data", models.JSONField(help_text="Empty if it could not be prepared.", null=True)),
                ("encrypted_key", models.TextField(blank=True)),
                ("created_at", models.DateTimeField()),
                (
                    "unsettled_calls",
                    models.PositiveSmallIntegerField(default=0, help_text="Each may have made the machine."),
                ),
                ("called_at", models.DateTimeField(null=True)),
                ("machine_id", models.CharField(blank=True, max_length=255)),
                ("checked_at", models.DateTimeField()),
                (
                    "waited",
                    models.DurationField(
                        default=datetime.timedelta, help_text="For the machine, while the server was up."
                    ),
                ),
                (
                    "failure",
                    models.TextField(
                        blank=True, help_text="Why its machine is not, or no longer, to be used."
                    ),
                ),
                ("failure_kind", models.CharField(blank=True, max_length=16)),
                (
                    "shunned_until",
                    models.DateTimeField(help_text="Until then, nobody tries its offer there.", null=True),
                ),
                ("closed_at", models.DateTimeField(null=True)),
            ],
            options={
                "verbose_name_plural": "launches",
            },
        ),
        migrations.CreateModel(
            name="Orphan",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                (
                    "is_traced",
                    models.BooleanField(
                        help_text="Its project made it. Otherwise that project only came across it.",
                        verbose_name="origin known",
                    ),
                ),
                ("backend", models.CharField(max_length=200)),
                ("provider_id", models.CharField(max_length=200, verbose_name="provider account")),
                (
                    "kind",
                    models.CharField(
                        choices=[("machine", "machine"), ("address", "address"), ("volume", "volume")],
                        max_length=16,
                    ),
                ),
                ("region", models.CharField(max_length=64)),
                ("zone", models.CharField(blank=True, max_length=64)),
                ("resource_id", models.CharField(max_length=255)),
                ("token", models.UUIDField(null=True)),
                ("instance_type", models.CharField(blank=True, max_length=200)),
                ("is_stopped", models.BooleanField(default=False, verbose_name="stopped")),
                ("created_at", models.DateTimeField(verbose_name="found at")),
                ("seen_at", models.DateTimeField()),
                ("price", models.FloatField(help_text="In dollars an hour. Empty if unknown.", null=True)),
                (
                    "cost",
                    models.FloatField(default=0, help_text="In dollars, until it was last seen or closed."),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[("found", "found"), ("kept", "kept"), ("removing", "removing")],
                        default="found",
                        max_length=16,
                    ),
                ),
                (
                    "called_at",
                    models.DateTimeField(
                        help_text="When its provider was last asked to remove it.", null=True
                    ),
                ),
                ("error", models.TextField(blank=True, help_text="Why the last removal failed.")),
                (
                    "outcome",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("removed", "removed"),
                            ("gone", "gone"),
                            ("owned", "owned"),
                            ("unwatched", "unwatched"),
                        ],
                        max_length=16,
                    ),
                ),
                ("closed_at", models.DateTimeField(null=True)),
            ],
        ),
        migrations.CreateModel(
            name="PlacementGroup",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("region", models.CharField(max_length=64)),
                (
                    "due_at",
                    models.DateTimeField(
                        help_text="Set once it is unused: when to try deleting it.", null=True
                    ),
                ),
                ("failure", models.TextField(blank=True, help_text="Why the latest try failed.")),
            ],
        ),
        migrations.CreateModel(
            name="VolumeClaim",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="AuditedAccount",
            fields=[],
            options={
                "verbose_name": "audit",
                "proxy": True,
                "indexes": [],
                "constraints": [],
            },
            bases=("backends.account",),
        ),
        migrations.AddField(
            model_name="fleet",
            name="is_autocreated",
            field=models.BooleanField(default=False, verbose_name="auto-created"),
        ),
        migrations.AddField(
            model_name="fleet",
            name="top_up_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="fleet",
            name="top_up_count",
            field=models.PositiveIntegerField(
                default=0, help_text="Top-ups in a row. It sets the next pause."
            ),
        ),
        migrations.AddField(
            model_name="instance",
            name="held_blocks",
            field=models.PositiveIntegerField(help_text="That its holder will take. Empty: all.", null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="held_for",
            field=models.UUIDField(help_text="Who waits for it, and gets it first.", null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="idle_since",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="machine_due_at",
            field=models.DateTimeField(help_text="When to call its provider next.", null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="requisition",
            field=models.JSONField(help_text="What its machine has to be.", null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="throttled_calls",
            field=models.PositiveSmallIntegerField(default=0, help_text="For the offer that it is trying."),
        ),
        migrations.AlterField(
            model_name="allocation",
            name="ending",
            field=models.CharField(
                blank=True,
                choices=[
                    ("exited", "exited"),
                    ("stopped", "stopped"),
                    ("timed_out", "timed_out"),
                    ("over_log_quota", "over_log_quota"),
                    ("failed_to_start", "failed_to_start"),
                    ("no_container", "no_container"),
                    ("ports_taken", "ports_taken"),
                    ("volume_error", "volume_error"),
                    ("lost", "lost"),
                    ("unreachable", "unreachable"),
                ],
                max_length=32,
            ),
        ),
        migrations.AlterField(
            model_name="fleet",
            name="kind",
            field=models.CharField(
                choices=[("local", "Local"), ("ssh", "SSH"), ("cloud", "Cloud")], max_length=16
            ),
        ),
        migrations.AddIndex(
            model_name="instance",
            index=models.Index(
                condition=models.Q(("machine_due_at__isnull", False)),
                fields=["machine_due_at"],
                name="machines_due",
            ),
        ),
        migrations.AddIndex(
            model_name="instance",
            index=models.Index(
                condition=models.Q(("held_for__isnull", False)), fields=["held_for"], name="instances_held"
            ),
        ),
        migrations.CreateModel(
            name="Attachment",
            fields=[
                (
                    "volume",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.PROTECT,
                        primary_key=True,
                        related_name="attachment",
                        serialize=False,
                        to="fleets.volume",
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("attaching", "attaching"),
                            ("attached", "attached"),
                            ("detaching", "detaching"),
                        ],
                        default="attaching",
                        max_length=16,
                    ),
                ),
                (
                    "since",
                    models.DateTimeField(
                        default=django.utils.timezone.now, help_text="When it took its status."
                    ),
                ),
                ("devices", models.JSONField(default=list, help_text="Empty unless it is attached.")),
                (
                    "force_at",
                    models.DateTimeField(help_text="From then on, it is detached by force.", null=True),
                ),
                (
                    "instance",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="attachments",
                        to="fleets.instance",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="volume",
            name="account",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="volumes",
                to="backends.account",
                verbose_name="backend",
            ),
        ),
        migrations.AddField(
            model_name="volume",
            name="project",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="volumes", to="core.project"
            ),
        ),
        migrations.AddField(
            model_name="volume",
            name="user",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.AddField(
            model_name="launch",
            name="account",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="launches", to="backends.account"
            ),
        ),
        migrations.AddField(
            model_name="launch",
            name="instance",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="launches", to="fleets.instance"
            ),
        ),
        migrations.AddField(
            model_name="orphan",
            name="account",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="orphans", to="backends.account"
            ),
        ),
        migrations.AddField(
            model_name="placementgroup",
            name="account",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="placement_groups",
                to="backends.account",
            ),
        ),
        migrations.AddField(
            model_name="placementgroup",
            name="fleet",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT,
                related_name="placement_groups",
                to="fleets.fleet",
            ),
        ),
        migrations.AddField(
            model_name="launch",
            name="placement_group",
            field=models.ForeignKey(
                null=True,
                on_delete=django.db.models.deletion.SET_NULL,
                related_name="launches",
                to="fleets.placementgroup",
            ),
        ),
        migrations.AddField(
            model_name="volumeclaim",
            name="allocation",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="volume_claims",
                to="fleets.allocation",
            ),
        ),
        migrations.AddField(
            model_name="volumeclaim",
            name="attachment",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="claims", to="fleets.attachment"
            ),
        ),
        migrations.AddIndex(
            model_name="volume",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="volumes_due"
            ),
        ),
        migrations.AddConstraint(
            model_name="volume",
            constraint=models.UniqueConstraint(
                condition=models.Q(("deleted_at", None)),
                fields=("project", "name"),
                name="one_volume_per_name",
            ),
        ),
        migrations.AddIndex(
            model_name="orphan",
            index=models.Index(
                condition=models.Q(("closed_at", None)),
                fields=["backend", "provider_id"],
                name="open_orphans",
            ),
        ),
        migrations.AddConstraint(
            model_name="orphan",
            constraint=models.UniqueConstraint(
                fields=("backend", "provider_id", "resource_id", "kind", "region", "zone"),
                name="one_orphan_per_resource",
            ),
        ),
        migrations.AddIndex(
            model_name="launch",
            index=models.Index(
                condition=models.Q(("shunned_until__isnull", False)),
                fields=["shunned_until"],
                name="shortages",
            ),
        ),
        migrations.AddConstraint(
            model_name="launch",
            constraint=models.UniqueConstraint(
                condition=models.Q(("closed_at", None)),
                fields=("instance",),
                name="one_open_launch_per_instance",
            ),
        ),
        migrations.AddConstraint(
            model_name="volumeclaim",
            constraint=models.UniqueConstraint(
                fields=("allocation", "attachment"), name="one_claim_per_volume"
            ),
        ),
    ]
