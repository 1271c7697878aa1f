"""Run Stan statements: at once on data, and as JAX operations on parameters."""
