import uuid

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("core", "0001_initial"),
        ("fleets", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Repo",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(help_text="The client's `repo_id`.", max_length=200)),
                ("info", models.JSONField()),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="repos",
                        to="core.project",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="RepoLogin",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("encrypted_creds", models.TextField()),
                (
                    "repo",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="logins",
                        to="runs.repo",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                ("version", models.PositiveIntegerField(default=0, editable=False)),
                ("spec", models.JSONField()),
                ("repo_name", models.CharField(max_length=200)),
                ("priority", models.PositiveSmallIntegerField()),
                ("deployment_num", models.PositiveIntegerField(default=0)),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("pending", "pending"),
                            ("submitted", "submitted"),
                            ("provisioning", "provisioning"),
                            ("running", "running"),
                            ("terminating", "terminating"),
                            ("done", "done"),
                            ("failed", "failed"),
                            ("terminated", "terminated"),
                        ],
                        max_length=16,
                    ),
                ),
                (
                    "reason",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("all_jobs_done", "all_jobs_done"),
                            ("job_failed", "job_failed"),
                            ("retry_limit_exceeded", "retry_limit_exceeded"),
                            ("server_error", "server_error"),
                            ("stopped_by_user", "stopped_by_user"),
                            ("aborted_by_user", "aborted_by_user"),
                        ],
                        max_length=64,
                    ),
                ),
                (
                    "retry_count",
                    models.PositiveIntegerField(
                        default=0, help_text="Retries in a row. It sets the next pause."
                    ),
                ),
                (
                    "error_count",
                    models.PositiveSmallIntegerField(
                        default=0, help_text="Passes in a row that crashed on it."
                    ),
                ),
                ("submitted_at", models.DateTimeField()),
                (
                    "triggered_at",
                    models.DateTimeField(
                        help_text="Its place in the queue: its submission, or latest trigger."
                    ),
                ),
                (
                    "resume_at",
                    models.DateTimeField(
                        help_text="While it is pending: the next retry or trigger.", null=True
                    ),
                ),
                ("processed_at", models.DateTimeField()),
                ("due_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("deleted_at", models.DateTimeField(null=True)),
                (
                    "fleet",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="fleets.fleet",
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="runs",
                        to="core.project",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="runs",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=200)),
                ("version", models.PositiveIntegerField(default=0, editable=False)),
                ("replica_num", models.PositiveIntegerField()),
                ("job_num", models.PositiveIntegerField()),
                ("submission_num", models.PositiveIntegerField()),
                ("deployment_num", models.PositiveIntegerField()),
                ("superseded", models.BooleanField(default=False)),
                ("spec", models.JSONField()),
                ("demand", models.JSONField()),
                ("shape", models.CharField(help_text="A digest of the demand.", max_length=32)),
                ("retry_window_from", models.DateTimeField()),
                ("wait_until", models.DateTimeField(help_text="From then on, finding no room fails it.")),
                ("waits_for", models.TextField(blank=True)),
                ("placement", models.JSONField(help_text="Where it ran, as the client reads it.", null=True)),
                ("price", models.FloatField(default=0, help_text="In dollars an hour.")),
                ("on_spot", models.BooleanField(default=False)),
                (
                    "earlier_cost",
                    models.FloatField(default=0, help_text="Of the submissions before this one."),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("submitted", "submitted"),
                            ("provisioning", "provisioning"),
                            ("pulling", "pulling"),
                            ("running", "running"),
                            ("terminating", "terminating"),
                            ("done", "done"),
                            ("failed", "failed"),
                            ("terminated", "terminated"),
                            ("aborted", "aborted"),
                        ],
                        default="submitted",
                        max_length=16,
                    ),
                ),
                (
                    "reason",
                    models.CharField(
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
                            ("log_quota_exceeded", "log_quota_exceeded"),
                        ],
                        max_length=64,
                    ),
                ),
                ("message", models.TextField(blank=True)),
                ("exit_status", models.IntegerField(null=True)),
                ("submitted_at", models.DateTimeField()),
                ("placed_at", models.DateTimeField(null=True)),
                ("started_at", models.DateTimeField(null=True)),
                ("finished_at", models.DateTimeField(null=True)),
                ("attached_until", models.DateTimeField(null=True)),
                (
                    "allocation",
                    models.OneToOneField(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="job",
                        to="fleets.allocation",
                    ),
                ),
                (
                    "project",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="core.project",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="jobs",
                        to="runs.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Upload",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("used_at", models.DateTimeField()),
                (
                    "blob",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="fleets.blob"
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="run",
            name="uploads",
            field=models.ManyToManyField(related_name="runs", to="runs.upload"),
        ),
        migrations.AddConstraint(
            model_name="repo",
            constraint=models.UniqueConstraint(fields=("project", "name"), name="one_repo_per_name"),
        ),
        migrations.AddConstraint(
            model_name="repologin",
            constraint=models.UniqueConstraint(fields=("repo", "user"), name="one_login_per_user"),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(
                condition=models.Q(("status", "submitted")), fields=["project", "shape"], name="jobs_waiting"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=models.Index(fields=["submitted_at", "id"], name="jobs_by_time"),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                fields=("run", "replica_num", "job_num", "submission_num"), name="one_row_per_submission"
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.UniqueConstraint(
                condition=models.Q(("superseded", False)),
                fields=("run", "replica_num", "job_num"),
                name="one_live_submission",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=models.CheckConstraint(
                condition=models.Q(("superseded", False), ("finished_at__isnull", False), _connector="OR"),
                name="only_finished_jobs_are_superseded",
            ),
        ),
        migrations.AddConstraint(
            model_name="upload",
            constraint=models.UniqueConstraint(fields=("user", "blob"), name="one_upload_per_blob"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)), fields=["due_at"], name="runs_due"
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("finished_at", None)),
                fields=["project", "submitted_at", "id"],
                name="runs_active",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["project", "submitted_at", "id"], name="runs_by_project"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["submitted_at", "id"], name="runs_by_time"),
        ),
        migrations.AddConstraint(
            model_name="run",
            constraint=models.UniqueConstraint(
                condition=models.Q(("deleted_at", None)), fields=("project", "name"), name="one_run_per_name"
            ),
        ),
        migrations.AddConstraint(
            model_name="run",
            constraint=models.CheckConstraint(
                condition=models.Q(("deleted_at", None), ("finished_at__isnull", False), _connector="OR"),
                name="only_finished_runs_are_deleted",
            ),
        ),
    ]
