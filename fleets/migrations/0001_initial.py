import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("core", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Allocation",
            fields=[
                ("id", models.UUIDField(editable=False, primary_key=True, serialize=False)),
                ("owner_id", models.UUIDField(help_text="What to nudge when the host reports.")),
                ("blocks", models.JSONField()),
                (
                    "encrypted_workload",
                    models.TextField(help_text="It holds secrets, so it is erased on release."),
                ),
                (
                    "desired",
                    models.CharField(
                        choices=[("hold", "hold"), ("run", "run"), ("stop", "stop"), ("kill", "kill")],
                        default="run",
                        max_length=8,
                    ),
                ),
                ("released_at", models.DateTimeField(null=True)),
                ("pulling_at", models.DateTimeField(null=True)),
                ("started_at", models.DateTimeField(null=True)),
                (
                    "ports",
                    models.JSONField(
                        default=dict, help_text="The host's port for each one that is published."
                    ),
                ),
                (
                    "door",
                    models.CharField(
                        blank=True, help_text="The socket on the host that takes visits.", max_length=108
                    ),
                ),
                ("output_size", models.PositiveBigIntegerField(default=0)),
                (
                    "ending",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("exited", "exited"),
                            ("stopped", "stopped"),
                            ("timed_out", "timed_out"),
                            ("over_log_quota", "over_log_quota"),
                            ("failed_to_start", "failed_to_start"),
                            ("no_container", "no_container"),
                            ("ports_taken", "ports_taken"),
                            ("lost", "lost"),
                            ("unreachable", "unreachable"),
                        ],
                        max_length=32,
                    ),
                ),
                ("exit_status", models.IntegerField(null=True)),
                ("message", models.TextField(blank=True)),
            ],
        ),
        migrations.CreateModel(
            name="Blob",
            fields=[
                (
                    "hash",
                    models.CharField(
                        help_text="SHA-256, in hex.", max_length=64, primary_key=True, serialize=False
                    ),
                ),
                ("size", models.PositiveBigIntegerField()),
                ("is_whole", models.BooleanField(default=False)),
                ("stored_at", models.DateTimeField(help_text="The last time that anyone began to store it.")),
            ],
        ),
        migrations.CreateModel(
            name="Link",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("seen_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Fleet",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                ("version", models.PositiveIntegerField(default=0, editable=False)),
                ("kind", models.CharField(choices=[("local", "Local"), ("ssh", "SSH")], max_length=16)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("active", "active"),
                            ("terminating", "terminating"),
                            ("terminated", "terminated"),
                        ],
                        default="active",
                        max_length=16,
                    ),
                ),
                ("spec", models.JSONField()),
                ("is_cluster", models.BooleanField(default=False, verbose_name="cluster")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("due_at", models.DateTimeField(null=True)),
                (
                    "project",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="fleets", to="core.project"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Instance",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                ("version", models.PositiveIntegerField(default=0, editable=False)),
                ("number", models.PositiveIntegerField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "pending"),
                            ("provisioning", "provisioning"),
                            ("idle", "idle"),
                            ("busy", "busy"),
                            ("terminating", "terminating"),
                            ("terminated", "terminated"),
                        ],
                        default="pending",
                        max_length=16,
                    ),
                ),
                (
                    "status_message",
                    models.TextField(blank=True, help_text="Why it is not ready, or why it was terminated."),
                ),
                ("termination_reason", models.CharField(blank=True, max_length=64)),
                (
                    "is_shown",
                    models.BooleanField(
                        default=True,
                        help_text="In its fleet. One whose set-up failed is, until the fleet is applied again.",
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("finished_at", models.DateTimeField(null=True)),
                ("due_at", models.DateTimeField(null=True)),
                ("hostname", models.CharField(max_length=255)),
                (
                    "local_machine_id",
                    models.UUIDField(help_text="The server's machine that this instance is.", null=True),
                ),
                (
                    "address",
                    models.CharField(
                        blank=True, help_text="With port and jump host, if it is SSH.", max_length=600
                    ),
                ),
                ("encrypted_route", models.TextField(blank=True)),
                ("encrypted_last_route", models.TextField(blank=True, help_text="The latest that worked.")),
                (
                    "network",
                    models.CharField(
                        blank=True, help_text="Where its internal address must be.", max_length=64
                    ),
                ),
                (
                    "requested_blocks",
                    models.PositiveIntegerField(
                        help_text="Empty means auto. With 0, it leaves once idle.", null=True
                    ),
                ),
                ("host_keys", models.JSONField(default=dict, help_text="Pinned at first contact.")),
                (
                    "identity",
                    models.CharField(blank=True, help_text="Its boot id and host key.", max_length=200),
                ),
                ("internal_address", models.CharField(blank=True, max_length=64)),
                (
                    "user",
                    models.CharField(
                        blank=True, help_text="The account that the agent runs in.", max_length=255
                    ),
                ),
                ("offer_data", models.JSONField(null=True, verbose_name="offer")),
                ("gpu_driver", models.TextField(blank=True, verbose_name="GPU driver")),
                ("runs_containers", models.BooleanField(default=False)),
                (
                    "health",
                    models.CharField(
                        choices=[("healthy", "healthy"), ("warning", "warning"), ("failure", "failure")],
                        default="healthy",
                        max_length=16,
                    ),
                ),
                ("problems", models.JSONField(default=list)),
                ("had_gpus", models.PositiveIntegerField(default=0, help_text="The most that it has shown.")),
                ("had_engine", models.BooleanField(default=False)),
                ("told_at", models.DateTimeField(null=True)),
                ("total_blocks", models.PositiveIntegerField(null=True)),
                (
                    "awaits_split",
                    models.BooleanField(default=False, help_text="Its GPUs changed under running jobs."),
                ),
                ("silent_for", models.DurationField(help_text="Empty while the host answers.", null=True)),
                ("unreachable", models.BooleanField(default=False)),
                ("link_id", models.UUIDField(null=True)),
                ("link_epoch", models.PositiveBigIntegerField(default=0)),
                (
                    "fleet",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="instances",
                        to="fleets.fleet",
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="instances",
                        to="core.project",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="BlockClaim",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("block", models.PositiveIntegerField()),
                (
                    "allocation",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="claims",
                        to="fleets.allocation",
                    ),
                ),
                (
                    "instance",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="claims",
                        to="fleets.instance",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="allocation",
            name="instance",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="allocations", to="fleets.instance"
            ),
        ),
        migrations.CreateModel(
            name="OutputChunk",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("offset", models.PositiveBigIntegerField()),
                ("size", models.PositiveIntegerField()),
                ("compressed", models.BinaryField()),
                ("received_at", models.DateTimeField()),
                (
                    "allocation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="chunks",
                        to="fleets.allocation",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="UsageSample",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("taken_at", models.DateTimeField(db_index=True)),
                ("cpu_percent", models.PositiveIntegerField(help_text="Of one CPU.")),
                ("memory_bytes", models.PositiveBigIntegerField()),
                ("working_set_bytes", models.PositiveBigIntegerField()),
                ("gpu_busy_percent", models.JSONField()),
                ("gpu_memory_bytes", models.JSONField()),
                (
                    "allocation",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="samples",
                        to="fleets.allocation",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="BlobPiece",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("offset", models.PositiveBigIntegerField()),
                ("data", models.BinaryField()),
                (
                    "blob",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="pieces",
                        to="fleets.blob",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("blob", "offset"), name="one_piece_per_offset")
                ],
            },
        ),
        migrations.AddIndex(
            model_name="fleet",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="fleets_due"
            ),
        ),
        migrations.AddConstraint(
            model_name="fleet",
            constraint=models.UniqueConstraint(
                condition=models.Q(("status", "terminated"), _negated=True),
                fields=("project", "name"),
                name="one_fleet_per_name",
            ),
        ),
        migrations.AddIndex(
            model_name="instance",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="instances_due"
            ),
        ),
        migrations.AddConstraint(
            model_name="instance",
            constraint=models.UniqueConstraint(
                condition=models.Q(("status", "terminated"), _negated=True),
                fields=("fleet", "number"),
                name="one_instance_per_number",
            ),
        ),
        migrations.AddConstraint(
            model_name="instance",
            constraint=models.UniqueConstraint(
                condition=models.Q(("status__in", ["terminating", "terminated"]), _negated=True),
                fields=("local_machine_id",),
                name="one_instance_per_local_machine",
            ),
        ),
        migrations.AddConstraint(
            model_name="instance",
            constraint=models.UniqueConstraint(
                condition=models.Q(
                    models.Q(("status__in", ["terminating", "terminated"]), _negated=True),
                    models.Q(("address", ""), _negated=True),
                ),
                fields=("address",),
                name="one_instance_per_address",
            ),
        ),
        migrations.AddConstraint(
            model_name="instance",
            constraint=models.UniqueConstraint(
                condition=models.Q(
                    models.Q(("status__in", ["terminating", "terminated"]), _negated=True),
                    models.Q(("identity", ""), _negated=True),
                ),
                fields=("identity",),
                name="one_instance_per_machine",
            ),
        ),
        migrations.AddConstraint(
            model_name="blockclaim",
            constraint=models.UniqueConstraint(fields=("instance", "block"), name="one_owner_per_block"),
        ),
        migrations.AddIndex(
            model_name="allocation",
            index=models.Index(
                condition=models.Q(("released_at", None)), fields=["instance"], name="allocations_held"
            ),
        ),
        migrations.AddConstraint(
            model_name="outputchunk",
            constraint=models.UniqueConstraint(fields=("allocation", "offset"), name="one_chunk_per_offset"),
        ),
        migrations.AddIndex(
            model_name="usagesample",
            index=models.Index(fields=["allocation", "taken_at"], name="samples_by_allocation"),
        ),
    ]
