"""The C kernel. Everything else about the package is in pyproject.toml."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "p2pd.tensors._native",
            ["p2pd/tensors/_native.c"],
            # A fused multiply-add rounds once where the protocol rounds twice, and would fork the swarm.
            extra_compile_args=["-O3", "-fno-math-errno", "-ffp-contract=off"],
            optional=True,  # numpy computes the same bytes
        )
    ]
)
