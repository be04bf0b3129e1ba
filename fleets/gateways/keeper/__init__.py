"""What runs on a gateway's machine. It needs only Python 3.11, and imports nothing from outside itself."""
