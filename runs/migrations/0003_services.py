import uuid

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0003_services"),
        ("fleets", "0003_services"),
        ("runs", "0002_clouds"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Deployment",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("num", models.PositiveIntegerField(verbose_name="number")),
                ("spec", models.JSONField()),
                ("revisions", models.JSONField(default=dict, help_text="By group.")),
                (
                    "changes",
                    models.TextField(blank=True, help_text="The fields that differ from the one before."),
                ),
                (
                    "is_completed",
                    models.BooleanField(
                        default=False, help_text="It replaced all before it.", verbose_name="completed"
                    ),
                ),
                ("created_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Proxy",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("seen_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="ReplicaUse",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Service",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="service",
                        serialize=False,
                        to="runs.run",
                    ),
                ),
                (
                    "is_on_gateway",
                    models.BooleanField(default=False, help_text="Otherwise the server's proxy serves it."),
                ),
                ("url", models.TextField()),
                ("model_name", models.TextField(blank=True)),
                ("model_url", models.TextField(blank=True)),
                (
                    "counts",
                    models.JSONField(
                        default=dict, help_text="By group: the replicas wanted, and since when."
                    ),
                ),
                (
                    "stable_num",
                    models.PositiveIntegerField(
                        default=0, help_text="The latest deployment that was completed."
                    ),
                ),
                (
                    "halted_num",
                    models.PositiveIntegerField(help_text="The latest whose rollout was halted.", null=True),
                ),
                ("halt_reason", models.TextField(blank=True)),
                (
                    "note",
                    models.TextField(blank=True, help_text="Why its replicas are not as its spec has them."),
                ),
            ],
        ),
        migrations.AddField(
            model_name="job",
            name="draining_since",
            field=models.DateTimeField(help_text="Until no request of it is left.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="group",
            field=models.CharField(blank=True, max_length=40),
        ),
        migrations.AddField(
            model_name="job",
            name="is_dismissed",
            field=models.BooleanField(default=False, help_text="It no longer counts, however it ends."),
        ),
        migrations.AddField(
            model_name="job",
            name="is_extra",
            field=models.BooleanField(
                default=False, help_text="Added later, so it waits for room without end."
            ),
        ),
        migrations.AddField(
            model_name="job",
            name="probe_due_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="probe_results",
            field=models.JSONField(default=list),
        ),
        migrations.AddField(
            model_name="job",
            name="registered_at",
            field=models.DateTimeField(help_text="Empty unless it gets requests.", null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="retry_at",
            field=models.DateTimeField(null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="retry_count",
            field=models.PositiveIntegerField(default=0),
        ),
        migrations.AddField(
            model_name="job",
            name="revision",
            field=models.CharField(
                blank=True, help_text="A digest of what it runs, and on what.", max_length=32
            ),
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
                    ("scaled_down", "scaled_down"),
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
                    ("gateway_error", "gateway_error"),
                    ("volume_error", "volume_error"),
                    ("log_quota_exceeded", "log_quota_exceeded"),
                ],
                max_length=64,
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("probe_due_at__isnull", False)),
                fields=["probe_due_at"],
                name="probes_due",
            ),
        ),
        migrations.AddField(
            model_name="deployment",
            name="run",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="deployments",
                to="runs.run",
            ),
        ),
        migrations.AddField(
            model_name="deployment",
            name="user",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.PROTECT, related_name="+", to=settings.AUTH_USER_MODEL
            ),
        ),
        migrations.AddField(
            model_name="replicause",
            name="job",
            field=models.ForeignKey(
                on_delete=django.db.models.deletion.CASCADE, related_name="uses", to="runs.job"
            ),
        ),
        migrations.AddField(
            model_name="replicause",
            name="proxy",
            field=models.ForeignKey(
                db_index=False,
                on_delete=django.db.models.deletion.CASCADE,
                related_name="uses",
                to="runs.proxy",
            ),
        ),
        migrations.AddConstraint(
            model_name="deployment",
            constraint=models.UniqueConstraint(fields=("run", "num"), name="one_deployment_per_number"),
        ),
        migrations.AddConstraint(
            model_name="replicause",
            constraint=models.UniqueConstraint(fields=("proxy", "job"), name="one_use_per_proxy"),
        ),
    ]
