import uuid

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0006_scheduling"),
        ("fleets", "0006_scheduling"),
        ("runs", "0004_console"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="gpu_count",
            field=models.PositiveSmallIntegerField(
                db_default=0, default=0, help_text="Held, or being launched."
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="gpu_name",
            field=models.CharField(blank=True, db_default="", default="", max_length=200),
        ),
        migrations.AddField(
            model_name="job",
            name="is_preemptible",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="job",
            name="is_requeued",
            field=models.BooleanField(db_default=False, default=False, help_text="Its room was taken away."),
        ),
        migrations.AddField(
            model_name="job",
            name="is_reserving",
            field=models.BooleanField(db_default=False, default=False, help_text="Room is held for it."),
        ),
        migrations.AddField(
            model_name="job",
            name="time_limit",
            field=models.DurationField(help_text="Its `max_duration`, and the time to stop it.", null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="held_for",
            field=models.CharField(
                blank=True,
                choices=[("runs", "runs"), ("turn", "turn")],
                db_default="",
                default="",
                max_length=8,
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="hold_note",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="run",
            name="is_awaited",
            field=models.BooleanField(
                db_default=False, default=False, help_text="Others must hear of its end."
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="member_num",
            field=models.PositiveIntegerField(help_text="Its place in its parameter sweep.", null=True),
        ),
        migrations.CreateModel(
            name="Dependency",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(db_index=True, max_length=200)),
                (
                    "is_open",
                    models.BooleanField(help_text="Until `run` has been told how `needed` has ended."),
                ),
                (
                    "needed",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="runs.run",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="dependencies",
                        to="runs.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="ParameterSweep",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                (
                    "digest",
                    models.CharField(
                        help_text="Of the request, so that a repeat is known as one.", max_length=64
                    ),
                ),
                ("size", models.PositiveIntegerField(verbose_name="runs")),
                ("max_running", models.PositiveIntegerField(verbose_name="at a time")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("running", "running"),
                            ("terminating", "terminating"),
                            ("done", "done"),
                            ("failed", "failed"),
                            ("terminated", "terminated"),
                        ],
                        default="running",
                        max_length=16,
                    ),
                ),
                (
                    "reason",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("stopped_by_user", "stopped_by_user"),
                            ("aborted_by_user", "aborted_by_user"),
                        ],
                        max_length=64,
                    ),
                ),
                ("submitted_at", models.DateTimeField()),
                ("due_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="parameter_sweeps",
                        to="core.project",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="run",
            name="parameter_sweep",
            field=models.ForeignKey(
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="runs",
                to="runs.parametersweep",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("parameter_sweep__isnull", False)),
                fields=["parameter_sweep", "status"],
                name="members_by_status",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("finished_at", None), ("parameter_sweep__isnull", False)),
                fields=["parameter_sweep", "held_for", "member_num"],
                name="members_by_turn",
            ),
        ),
        migrations.AddIndex(
            model_name="dependency",
            index=models.Index(
                condition=models.Q(("is_open", True)), fields=["needed", "id"], name="dependencies_open"
            ),
        ),
        migrations.AddIndex(
            model_name="parametersweep",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="parameter_sweeps_due"
            ),
        ),
        migrations.AddConstraint(
            model_name="parametersweep",
            constraint=models.UniqueConstraint(
                fields=("project", "name"), name="one_parameter_sweep_per_name"
            ),
        ),
    ]
