"""The plugin needs no conftest. This one only sets up the project's own tests."""

import hypothesis

pytest_plugins = ["pytester"]

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")
