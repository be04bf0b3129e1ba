import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("fleets", "0004_console"),
    ]

    operations = [
        migrations.AddField(
            model_name="instance",
            name="encrypted_rental",
            field=models.TextField(
                blank=True, help_text="What it starts if it is a container. Erased once it is up."
            ),
        ),
        migrations.AddField(
            model_name="instance",
            name="hold_id",
            field=models.UUIDField(
                help_text="Shared by the instances that one replica has added.", null=True
            ),
        ),
        migrations.AddField(
            model_name="instance",
            name="hold_rank",
            field=models.PositiveIntegerField(default=0, help_text="The number of the job that it is for."),
        ),
        migrations.AddField(
            model_name="launch",
            name="encrypted_secrets",
            field=models.TextField(blank=True, help_text="The ticket's."),
        ),
        migrations.AddField(
            model_name="launch",
            name="fabric",
            field=models.CharField(
                blank=True, help_text="Of its placement group, which may be gone.", max_length=64
            ),
        ),
        migrations.AddField(
            model_name="launch",
            name="group_size",
            field=models.PositiveIntegerField(help_text="If its ticket is for a compute group.", null=True),
        ),
        migrations.AddField(
            model_name="placementgroup",
            name="fabric",
            field=models.CharField(blank=True, max_length=64),
        ),
        migrations.AddField(
            model_name="volume",
            name="is_for_containers",
            field=models.BooleanField(default=False, help_text="It is mounted, and never attached."),
        ),
        migrations.AddField(
            model_name="volume",
            name="is_shared",
            field=models.BooleanField(default=False, help_text="Several instances can mount it at once."),
        ),
        migrations.AddField(
            model_name="volume",
            name="is_zoneless",
            field=models.BooleanField(default=False, help_text="In place of a zone, where there are none."),
        ),
        migrations.AlterField(
            model_name="orphan",
            name="kind",
            field=models.CharField(
                choices=[
                    ("machine", "machine"),
                    ("address", "address"),
                    ("volume", "volume"),
                    ("balancer", "balancer"),
                    ("login", "login"),
                ],
                max_length=16,
            ),
        ),
        migrations.AlterField(
            model_name="orphan",
            name="region",
            field=models.CharField(max_length=255),
        ),
        migrations.AlterField(
            model_name="volume",
            name="region",
            field=models.CharField(blank=True, max_length=255),
        ),
        migrations.CreateModel(
            name="Mounting",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                (
                    "instance",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="mountings",
                        to="fleets.instance",
                    ),
                ),
                (
                    "volume",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="mountings",
                        to="fleets.volume",
                    ),
                ),
            ],
        ),
    ]
