from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("runs", "0005_scheduling"),
    ]

    operations = [
        migrations.AddField(
            model_name="job",
            name="expected_at",
            field=models.DateTimeField(help_text="Its estimated start, while it waits.", null=True),
        ),
    ]
