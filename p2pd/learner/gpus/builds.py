"""Which build of PyTorch suits a driver and its cards. The installer runs it too, so it needs no package."""

from dataclasses import dataclass

from p2pd.learner.gpus.machine import Capability, GpuHost

# The oldest driver series for each major version of CUDA.
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
_INDEX = "https://download.pytorch.org/whl/"


@dataclass(frozen=True)
class Build:
    version: str
    cuda: tuple[int, int]
    oldest_card: Capability
    newest_card: Capability
    is_on_pypi: bool = False

    @property
    def pip_arguments(self) -> list[str]:
        if self.is_on_pypi:
            return [f"torch=={self.version}"]
        tag = f"cu{self.cuda[0]}{self.cuda[1]}"
        return [f"torch=={self.version}+{tag}", "--index-url", _INDEX + tag]

    def suits(self, machine: GpuHost) -> bool:
        series = machine.driver_series
        has_driver = series is None or series >= OLDEST_DRIVER[self.cuda[0]]
        return has_driver and all(
            self.oldest_card <= card <= self.newest_card for card in machine.capabilities
        )


# The first is the one in requirements.lock. A later one is for where those before it cannot run.
BUILDS = (
    Build("2.13.0", (13, 0), (7, 5), (99, 9), is_on_pypi=True),
    Build("2.13.0", (12, 6), (5, 0), (9, 0)),
    Build("2.13.0", (12, 9), (7, 5), (12, 9)),
    Build("2.7.1", (11, 8), (5, 0), (9, 0)),
)


def build_for(machine: GpuHost) -> Build | None:
    """None if the driver or a card is too old for any."""
    return next((build for build in BUILDS if build.suits(machine)), None)
