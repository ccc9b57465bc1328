"""The compute of one rank's experts."""
