import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0006_scheduling"),
        ("fleets", "0005_rentals"),
    ]

    operations = [
        migrations.CreateModel(
            name="ImportedFleet",
            fields=[],
            options={
                "proxy": True,
                "indexes": [],
                "constraints": [],
            },
            bases=("fleets.fleet",),
        ),
        migrations.AddField(
            model_name="allocation",
            name="drain",
            field=models.CharField(
                blank=True,
                choices=[("movable", "movable"), ("all", "all")],
                db_default="",
                default="",
                max_length=8,
            ),
        ),
        migrations.AddField(
            model_name="fleet",
            name="status_message",
            field=models.TextField(blank=True, db_default="", default="", help_text="Why it does not grow."),
        ),
        migrations.AddField(
            model_name="fleet",
            name="withheld_size",
            field=models.PositiveIntegerField(help_text="It grows to it once the budget allows.", null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="cordon_reason",
            field=models.TextField(blank=True, db_default="", default=""),
        ),
        migrations.AddField(
            model_name="instance",
            name="cordoned_at",
            field=models.DateTimeField(help_text="Since then it gets no new jobs.", null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="excused_at",
            field=models.DateTimeField(help_text="Earlier failures to start do not cordon it.", null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="has_drain",
            field=models.BooleanField(db_default=False, default=False, help_text="Until it is uncordoned."),
        ),
        migrations.CreateModel(
            name="Export",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                ("is_global", models.BooleanField(default=False, verbose_name="global")),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("fleets", models.ManyToManyField(related_name="exports", to="fleets.fleet")),
                ("importers", models.ManyToManyField(related_name="+", to="core.project")),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="exports",
                        to="core.project",
                    ),
                ),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("project", "name"), name="one_export_per_name")
                ],
            },
        ),
    ]
