from django.db import migrations

from outbox.django.operations import InstallSchema


class Migration(migrations.Migration):
    operations = (InstallSchema(version=3),)
