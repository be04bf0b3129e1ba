#!/usr/bin/env python
import os
import sys

from django.core.management import execute_from_command_line

from dstackd.environment import read_environment

if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "dstackd.settings")
    environment = read_environment(os.environ)
    if environment.database_url is None:
        environment.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)  # SQLite makes no folders.
    execute_from_command_line(sys.argv)
