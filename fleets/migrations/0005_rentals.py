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
            model_name="launch",
            name="leader",
            field=models.ForeignKey(
                help_text="The launch that made its compute group, and whose ticket it shares.",
                null=True,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="followers",
                to="fleets.launch",
            ),
        ),
        migrations.AddField(
            model_name="placementgroup",
            name="fabric",
            field=models.CharField(blank=True, max_length=64),
        ),
    ]
