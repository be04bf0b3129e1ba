import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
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
    ]
