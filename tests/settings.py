"""For tests that run inside pytest's own process: real PostgreSQL, with in-process locks and broker."""

import os
from datetime import timedelta

for name in [name for name in os.environ if name.startswith("DSTACKD_") and "_TEST_" not in name]:
    del os.environ[name]  # A developer's own server must stay out of reach.

os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true")

from dstackd.settings import *  # noqa: E402, F403

WHITENOISE_AUTOREFRESH = True  # Otherwise each test client scans the static files.
DATA_DIR = None  # Tests that need one set their own.
CATALOGUE_URL = "/no/catalogue"  # Never the public one. Tests that need one set their own.
NEBIUS_ENDPOINT = RUNPOD_ENDPOINT = VASTAI_ENDPOINT = "http://127.0.0.1:1"  # Likewise.
PLUGIN_TIME_LIMIT = timedelta(minutes=2)  # A stall of the machine is no policy that hangs.
SECRET_KEYS = ("a key that protects nothing but test data",)
# The port is filled in once a test has asked for the database.
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": "dstackd",
        "USER": "postgres",
        "HOST": "127.0.0.1",
        "OPTIONS": {"options": "-c jit=off"},
    }
}
