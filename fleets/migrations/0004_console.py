import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("backends", "0001_clouds"),
        ("fleets", "0003_services"),
    ]

    operations = [
        migrations.CreateModel(
            name="PriceChange",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("since", models.DateTimeField()),
                ("price", models.FloatField(help_text="In dollars an hour.")),
            ],
        ),
        migrations.AddField(
            model_name="allocation",
            name="output_pruned_at",
            field=models.DateTimeField(help_text="Since then, a note stands for its output.", null=True),
        ),
        migrations.AddField(
            model_name="gateway",
            name="given_spec",
            field=models.JSONField(help_text="As its user gave it, if a policy changed it.", null=True),
        ),
        migrations.AddField(
            model_name="volume",
            name="given_spec",
            field=models.JSONField(help_text="As its user gave it, if a policy changed it.", null=True),
        ),
        migrations.AddIndex(
            model_name="launch",
            index=models.Index(fields=["closed_at"], name="launches_by_end"),
        ),
        migrations.AddField(
            model_name="pricechange",
            name="instance",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE,
                related_name="price_changes",
                to="fleets.instance",
            ),
        ),
    ]
