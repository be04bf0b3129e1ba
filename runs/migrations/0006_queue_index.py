from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0006_scheduling"),
        ("fleets", "0006_scheduling"),
        ("runs", "0005_scheduling"),
    ]

    operations = [
        migrations.RemoveIndex(
            model_name="job",
            name="jobs_waiting",
        ),
        migrations.AddField(
            model_name="job",
            name="expected_at",
            field=models.DateTimeField(help_text="Its estimated start, while it waits.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="lane",
            field=models.CharField(blank=True, db_default="", default="", max_length=32),
        ),
        migrations.AddField(
            model_name="job",
            name="turn",
            field=models.BigIntegerField(db_default=0, default=0, help_text="In its lane."),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("status", "submitted")),
                fields=["project", "lane", "turn", "run"],
                name="jobs_by_turn",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("status", "submitted")),
                fields=["project", "wait_until"],
                name="jobs_by_patience",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(
                    ("status", "submitted"),
                    models.Q(("is_reserving", True), ("waits_for", ""), _connector="OR"),
                ),
                fields=["project"],
                name="jobs_reserving_or_untold",
            ),
        ),
    ]
