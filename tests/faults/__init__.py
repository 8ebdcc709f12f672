"""A seeded simulation of a cluster under faults, over the services' own policy and `apply`.

docs/faults.md says what it models and what it checks.
"""
