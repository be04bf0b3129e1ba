from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleets", "0002_clouds"),
    ]

    operations = [
        migrations.CreateModel(
            name="RequestCount",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("owner_id", models.UUIDField()),
                ("counted_at", models.DateTimeField()),
                ("count", models.PositiveIntegerField()),
            ],
        ),
        migrations.AddField(
            model_name="allocation",
            name="is_on_host_network",
            field=models.BooleanField(default=False, help_text="Then that port is the host's too."),
        ),
        migrations.AddField(
            model_name="allocation",
            name="port",
            field=models.PositiveIntegerField(
                help_text="Where the workload serves, as it sees it.", null=True
            ),
        ),
        migrations.AddConstraint(
            model_name="allocation",
            constraint=models.UniqueConstraint(
                condition=models.Q(
                    ("is_on_host_network", True), ("port__isnull", False), ("released_at", None)
                ),
                fields=("instance", "port"),
                name="one_owner_per_port",
            ),
        ),
        migrations.AddIndex(
            model_name="requestcount",
            index=models.Index(fields=["owner_id", "counted_at"], name="requests_by_owner"),
        ),
    ]
