import datetime
import uuid

import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("backends", "0001_clouds"),
        ("core", "0002_clouds"),
        ("fleets", "0001_initial"),
    ]

    operations = [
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
            ],
        ),
        migrations.AddField(
            model_name="fleet",
            name="is_autocreated",
            field=models.BooleanField(default=False, verbose_name="auto-created"),
        ),
        migrations.AddField(
            model_name="fleet",
            name="top_up_count",
            field=models.PositiveIntegerField(
                default=0, help_text="Top-ups in a row. It sets the next pause."
            ),
        ),
        migrations.AddField(
            model_name="fleet",
            name="topped_up_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="instance",
            name="held_blocks",
            field=models.PositiveIntegerField(default=0),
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
    ]
