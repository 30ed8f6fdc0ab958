"""Whatever turns queries into rankings."""
