"""What the cloud audit has found."""
