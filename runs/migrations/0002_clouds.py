import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0002_clouds"),
        ("fleets", "0002_clouds"),
        ("runs", "0001_initial"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="awaited",
            field=models.ForeignKey(
                db_index=False,
                help_text="Held for it, until all of its replica's are up.",
                null=True,
                on_delete=django.db.models.deletion.PROTECT,
                related_name="+",
                to="fleets.instance",
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="failed_launches",
            field=models.PositiveIntegerField(default=0, help_text="It sets the next pause."),
        ),
        migrations.AddField(
            model_name="job",
            name="has_volumes",
            field=models.BooleanField(default=False),
        ),
        migrations.AddField(
            model_name="job",
            name="launch_after",
            field=models.DateTimeField(help_text="Until then it takes only existing instances.", null=True),
        ),
        migrations.AlterField(
            model_name="job",
            name="reason",
            field=models.CharField(
                blank=True,
                choices=[
                    ("done_by_runner", "done_by_runner"),
                    ("aborted_by_user", "aborted_by_user"),
                    ("terminated_by_user", "terminated_by_user"),
                    ("terminated_by_server", "terminated_by_server"),
                    ("max_duration_exceeded", "max_duration_exceeded"),
                    ("inactivity_duration_exceeded", "inactivity_duration_exceeded"),
                    ("terminated_due_to_utilization_policy", "terminated_due_to_utilization_policy"),
                    ("failed_to_start_due_to_no_capacity", "failed_to_start_due_to_no_capacity"),
                    ("interrupted_by_no_capacity", "interrupted_by_no_capacity"),
                    ("container_exited_with_error", "container_exited_with_error"),
                    ("creating_container_error", "creating_container_error"),
                    ("ports_binding_failed", "ports_binding_failed"),
                    ("executor_error", "executor_error"),
                    ("instance_unreachable", "instance_unreachable"),
                    ("waiting_instance_limit_exceeded", "waiting_instance_limit_exceeded"),
                    ("volume_error", "volume_error"),
                    ("log_quota_exceeded", "log_quota_exceeded"),
                ],
                max_length=64,
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("awaited__isnull", False)), fields=["project"], name="jobs_awaiting"
            ),
        ),
    ]
