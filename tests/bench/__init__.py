import os

import django

# The tests' support imports models. Only `stock` opens a database: that of the server under test.
os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dstackd.settings")
django.setup()
