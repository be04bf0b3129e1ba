from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="BeatLease",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("holder", models.UUIDField(null=True)),
                ("renewed_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="CpuTime",
            fields=[
                ("job_id", models.UUIDField(primary_key=True, serialize=False)),
                ("seconds", models.FloatField()),
                ("counted_until", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Presence",
            fields=[
                ("id", models.UUIDField(primary_key=True, serialize=False)),
                ("role", models.CharField(max_length=16)),
                ("queue", models.CharField(blank=True, max_length=16)),
                ("host", models.CharField(max_length=255)),
                (
                    "trouble",
                    models.TextField(blank=True, help_text='Why it does no work. Completes "it ...".'),
                ),
                (
                    "backlog",
                    models.PositiveIntegerField(
                        default=0, help_text="Tasks that wait for one of its threads."
                    ),
                ),
                ("seen_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("metric", models.CharField(max_length=100)),
                ("labels", models.TextField(help_text="Their values, as a JSON list.")),
                ("part", models.CharField(max_length=16)),
                ("value", models.FloatField()),
                ("added_at", models.DateTimeField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("metric", "labels", "part"), name="one_tally_per_cell")
                ],
            },
        ),
    ]
