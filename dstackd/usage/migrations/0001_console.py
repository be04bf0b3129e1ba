import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("core", "0004_console"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Mark",
            fields=[
                ("id", models.PositiveSmallIntegerField(default=1, primary_key=True, serialize=False)),
                ("recorded_until", models.DateTimeField()),
                (
                    "unbilled_ids",
                    models.JSONField(
                        default=list,
                        help_text="Launches and volumes that it has passed before their provider confirmed them.",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Reading",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("step", models.DurationField()),
                ("start", models.DateTimeField()),
                ("looks", models.PositiveIntegerField(default=0)),
                ("sums", models.JSONField(default=dict, help_text="By project: the fields of a `Level`.")),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("step", "start"), name="one_reading_per_step")
                ],
            },
        ),
        migrations.CreateModel(
            name="Entry",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("day", models.DateField()),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("job", "job"),
                            ("idle", "idle"),
                            ("volume", "volume"),
                            ("gateway", "gateway"),
                        ],
                        max_length=16,
                    ),
                ),
                ("gpu", models.TextField(blank=True, verbose_name="GPU type")),
                ("gpu_hours", models.FloatField(default=0)),
                ("sampled_gpu_hours", models.FloatField(default=0)),
                ("unused_gpu_hours", models.FloatField(default=0)),
                ("idle_gpu_hours", models.FloatField(default=0)),
                ("cost", models.FloatField(default=0)),
                ("unused_cost", models.FloatField(default=0)),
                ("idle_cost", models.FloatField(default=0)),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="core.project",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        help_text="Only jobs have one.",
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "entries",
                "constraints": [
                    models.UniqueConstraint(
                        fields=("day", "project", "user", "kind", "gpu"), name="one_entry_per_user"
                    ),
                    models.UniqueConstraint(
                        condition=models.Q(("user", None)),
                        fields=("day", "project", "kind", "gpu"),
                        name="one_entry_per_project",
                    ),
                ],
            },
        ),
    ]
