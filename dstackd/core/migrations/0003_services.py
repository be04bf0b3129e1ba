from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0002_clouds"),
    ]

    operations = [
        migrations.AlterField(
            model_name="eventtarget",
            name="kind",
            field=models.CharField(
                choices=[
                    ("project", "Project"),
                    ("user", "User"),
                    ("secret", "Secret"),
                    ("backend", "Backend"),
                    ("volume", "Volume"),
                    ("gateway", "Gateway"),
                    ("fleet", "Fleet"),
                    ("instance", "Instance"),
                    ("run", "Run"),
                    ("job", "Job"),
                ],
                max_length=16,
            ),
        ),
    ]
