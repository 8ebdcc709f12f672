"""A whole fleet as a workload: its servers, its training pipelines and its inference."""
