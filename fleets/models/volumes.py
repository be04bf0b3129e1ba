"""Volumes, and their attachments to instances."""
