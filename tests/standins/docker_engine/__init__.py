"""A stand-in for Docker's engine, for machines that can run no real one.

`tests/support/engine.py` installs it in a FOLDER, where it listens on `docker.sock`. It needs only the
standard library, so that a test host's own Python can run it.

It holds each request against Docker's published API description, refuses those that break it and lists
them in FOLDER/violations. Commands really run, under bubblewrap, in the images of `registry.py`.
Devices, capabilities and the size of /dev/shm are only recorded, and every user is the engine's own outside.

SIGTERM ends it with all its containers. SIGHUP acts out a restart with live restore, SIGUSR1 one without.
"""
