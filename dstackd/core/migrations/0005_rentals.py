from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0004_console"),
    ]

    operations = [
        migrations.AddField(
            model_name="project",
            name="live_backends",
            field=models.JSONField(default=list, editable=False),
        ),
    ]
