"""Gateways, and what each is to serve."""
