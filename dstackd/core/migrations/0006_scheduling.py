import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0005_rentals"),
    ]

    operations = [
        migrations.AddField(
            model_name="project",
            name="queue_duration",
            field=models.DurationField(
                editable=False, help_text="How long a run may wait for room without `retry`.", null=True
            ),
        ),
        migrations.CreateModel(
            name="Allowance",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("weight", models.FloatField(default=1, help_text="Its share, against the others' weights.")),
                (
                    "max_gpus",
                    models.JSONField(blank=True, default=dict, help_text="By lower-case name, or `any`."),
                ),
                ("max_instances", models.PositiveIntegerField(blank=True, null=True)),
                (
                    "max_active_runs",
                    models.PositiveIntegerField(blank=True, help_text="Others wait.", null=True),
                ),
                ("max_priority", models.PositiveSmallIntegerField(blank=True, null=True)),
                ("monthly_budget", models.FloatField(blank=True, help_text="In dollars.", null=True)),
                ("warn_at_percent", models.PositiveSmallIntegerField(default=80)),
                ("stops_at_budget", models.BooleanField(default=False, help_text="Its running cloud work.")),
                (
                    "discipline",
                    models.CharField(
                        choices=[("backfill", "backfill"), ("greedy", "greedy"), ("strict", "strict")],
                        default="backfill",
                        max_length=16,
                    ),
                ),
                ("shares_fairly", models.BooleanField(default=False, help_text="Among its users.")),
                (
                    "may_borrow",
                    models.BooleanField(default=False, help_text="Idle quota, for preemptible runs."),
                ),
                (
                    "spent",
                    models.FloatField(default=0, editable=False, help_text="In the month of `spent_until`."),
                ),
                ("spent_until", models.DateTimeField(editable=False, null=True)),
                ("warned_in", models.DateField(editable=False, null=True)),
                ("exhausted_in", models.DateField(editable=False, null=True)),
                (
                    "project",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="allowances",
                        to="core.project",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("project", "user"), name="one_allowance_per_user"),
                    models.UniqueConstraint(
                        condition=models.Q(("user", None)),
                        fields=("project",),
                        name="one_allowance_per_project",
                    ),
                ],
            },
        ),
        migrations.CreateModel(
            name="Consumption",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("gpu_hours", models.FloatField()),
                ("counted_until", models.DateTimeField()),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="core.project",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("project", "user"), name="one_consumption_per_user")
                ],
            },
        ),
    ]
