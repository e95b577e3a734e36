"""Running a node where nobody types: in a container, or as a batch job."""
