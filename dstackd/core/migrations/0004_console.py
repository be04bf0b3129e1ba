from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("core", "0003_services"),
    ]

    operations = [
        migrations.AlterField(
            model_name="member",
            name="role",
            field=models.CharField(
                choices=[("admin", "Admin"), ("manager", "Manager"), ("user", "User"), ("viewer", "Viewer")],
                default="user",
                max_length=16,
            ),
        ),
    ]
