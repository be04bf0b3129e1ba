from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("backends", "0001_clouds"),
    ]

    operations = [
        migrations.AddField(
            model_name="stock",
            name="questions",
            field=models.JSONField(default=dict),
        ),
        migrations.AddField(
            model_name="stock",
            name="takes_searches",
            field=models.BooleanField(default=False),
        ),
    ]
