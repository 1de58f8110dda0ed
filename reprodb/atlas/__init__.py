"""A built-in suite of small cases with portable inputs."""
