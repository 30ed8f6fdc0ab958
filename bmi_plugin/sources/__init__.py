"""The built-in query sources."""
