import jax
from hypothesis import HealthCheck, settings

# Enough for every replica count that the tests put on devices of its own.
jax.config.update("jax_num_cpu_devices", 12)
jax.config.update("jax_platforms", "cpu")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
