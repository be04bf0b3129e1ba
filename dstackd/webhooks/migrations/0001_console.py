import uuid

import django.db.models.deletion
import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("core", "0004_console"),
    ]

    operations = [
        migrations.CreateModel(
            name="Bookmark",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("last_id", models.BigIntegerField(default=0)),
                ("gaps", models.JSONField(default=list, help_text="Ids below it that may yet be committed.")),
            ],
        ),
        migrations.CreateModel(
            name="Webhook",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("name", models.CharField(max_length=60)),
                ("encrypted_url", models.TextField()),
                ("encrypted_secret", models.TextField()),
                ("encrypted_former_secret", models.TextField(blank=True)),
                ("rotated_at", models.DateTimeField(null=True)),
                (
                    "format",
                    models.CharField(
                        choices=[("json", "JSON"), ("slack", "Slack")], default="json", max_length=16
                    ),
                ),
                ("kinds", models.JSONField(default=list)),
                ("statuses", models.JSONField(default=list)),
                ("is_active", models.BooleanField(default=True, verbose_name="active")),
                (
                    "starts_after",
                    models.BigIntegerField(help_text="The id of the last event target before it was active."),
                ),
                (
                    "failures",
                    models.PositiveIntegerField(
                        default=0, help_text="Times in a row that it was out of service."
                    ),
                ),
                (
                    "resume_at",
                    models.DateTimeField(
                        default=django.utils.timezone.now, help_text="It is sent nothing before that."
                    ),
                ),
                ("attempted_at", models.DateTimeField(null=True)),
                ("error", models.TextField(blank=True, verbose_name="last error")),
                (
                    "dropped",
                    models.PositiveBigIntegerField(
                        default=0, help_text="Deliveries that a full backlog lost."
                    ),
                ),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                (
                    "project",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="webhooks",
                        to="core.project",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                (
                    "id",
                    models.UUIDField(default=uuid.uuid4, editable=False, primary_key=True, serialize=False),
                ),
                ("event_id", models.UUIDField(verbose_name="webhook-id")),
                ("payload", models.JSONField()),
                (
                    "status",
                    models.CharField(
                        choices=[("pending", "Pending"), ("delivered", "Delivered"), ("failed", "Failed")],
                        default="pending",
                        max_length=16,
                    ),
                ),
                ("attempts", models.PositiveSmallIntegerField(default=0)),
                ("response_status", models.PositiveSmallIntegerField(null=True)),
                ("error", models.TextField(blank=True)),
                ("created_at", models.DateTimeField(verbose_name="event time")),
                ("attempted_at", models.DateTimeField(null=True, verbose_name="last attempt")),
                (
                    "due_at",
                    models.DateTimeField(
                        help_text="Set while it is pending.", null=True, verbose_name="next attempt"
                    ),
                ),
                (
                    "webhook",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="webhooks.webhook",
                    ),
                ),
            ],
            options={
                "verbose_name_plural": "deliveries",
            },
        ),
        migrations.AddConstraint(
            model_name="webhook",
            constraint=models.UniqueConstraint(fields=("project", "name"), name="one_webhook_per_name"),
        ),
        migrations.AddConstraint(
            model_name="webhook",
            constraint=models.UniqueConstraint(
                condition=models.Q(("project", None)), fields=("name",), name="one_server_webhook_per_name"
            ),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(fields=["webhook", "created_at", "id"], name="deliveries_of_webhook"),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(fields=["created_at", "id"], name="deliveries_by_time"),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(
                condition=models.Q(("due_at__isnull", False)),
                fields=["webhook", "due_at"],
                name="deliveries_due",
            ),
        ),
        migrations.AddConstraint(
            model_name="delivery",
            constraint=models.UniqueConstraint(fields=("webhook", "event_id"), name="one_delivery_per_event"),
        ),
    ]
