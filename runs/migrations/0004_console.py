from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0004_console"),
        ("fleets", "0004_console"),
        ("runs", "0003_services"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AddField(
            model_name="deployment",
            name="given_spec",
            field=models.JSONField(help_text="As its user gave it, if a policy changed it.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="cost_correction",
            field=models.FloatField(
                db_default=0, default=0, help_text="For the hours before its host's price changed."
            ),
        ),
        migrations.AddField(
            model_name="run",
            name="given_spec",
            field=models.JSONField(help_text="As its user gave it, if a policy changed it.", null=True),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("placed_at__isnull", False)), fields=["finished_at"], name="jobs_by_end"
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("status", "failed")), fields=["finished_at"], name="runs_failed"
            ),
        ),
    ]
