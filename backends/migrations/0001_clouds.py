import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("core", "0002_clouds"),
    ]

    operations = [
        migrations.CreateModel(
            name="Account",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                ("encrypted_config", models.TextField()),
                (
                    "provider_id",
                    models.CharField(help_text="The provider's name for the account.", max_length=200),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("deleted_at", models.DateTimeField(null=True)),
                (
                    "project",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="accounts",
                        to="core.project",
                    ),
                ),
            ],
            options={
                "verbose_name": "backend",
            },
        ),
        migrations.CreateModel(
            name="CatalogueCopy",
            fields=[
                ("provider", models.CharField(max_length=40, primary_key=True, serialize=False)),
                ("source", models.CharField(max_length=64)),
                ("version", models.CharField(blank=True, max_length=100)),
                ("packed_text", models.BinaryField()),
                ("digest", models.CharField(max_length=64)),
                ("skipped", models.PositiveIntegerField()),
                ("trouble", models.TextField(blank=True)),
                ("fetched_at", models.DateTimeField()),
                ("due_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Stock",
            fields=[
                (
                    "account",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="stock",
                        serialize=False,
                        to="backends.account",
                    ),
                ),
                ("packed_listings", models.BinaryField(default=b"")),
                ("digest", models.CharField(blank=True, max_length=64)),
                ("listing_count", models.PositiveIntegerField(default=0)),
                ("inquiries", models.JSONField(default=dict)),
                ("trouble", models.TextField(blank=True)),
                ("failures", models.PositiveIntegerField(default=0)),
                ("surveyed_at", models.DateTimeField(null=True)),
                ("due_at", models.DateTimeField(default=django.utils.timezone.now)),
            ],
        ),
        migrations.AddConstraint(
            model_name="account",
            constraint=models.UniqueConstraint(
                condition=models.Q(("deleted_at", None)),
                fields=("project", "name"),
                name="one_backend_per_type",
            ),
        ),
    ]
