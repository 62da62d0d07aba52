import jax
import pytest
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

# These spend their time compiling small programs, and test nothing of the machine code.
UNOPTIMIZED = {"rules", "strategies", "step", "large", "models"}


@pytest.fixture(autouse=True, scope="module")
def _compile_quickly(request):
    jax.config.update("jax_disable_most_optimizations", request.path.parent.name in UNOPTIMIZED)
