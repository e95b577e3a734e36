"""`python -m p2pd.learner.gpus.probe [INDEX...]`: start CUDA, run a kernel on each GPU, and print the result.

It has a process of its own, since CUDA can hang, cannot start twice, and keeps memory on every GPU it meets.
"""

import sys
import warnings
from collections.abc import Sequence

import torch

from p2pd.learner.gpus.findings import Card, CudaFindings


def examine(indexes: Sequence[int]) -> CudaFindings:
    found = CudaFindings(torch=str(torch.__version__), cuda=torch.version.cuda)
    if not (found.cuda or torch.version.hip):
        return found
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except (RuntimeError, AssertionError) as error:
        return found.replace(error=_first_line(error))
    present = range(torch.cuda.device_count())
    cards = tuple(_try(index) for index in present if index in indexes or not indexes)
    return found.replace(count=len(present), cards=cards)


def _try(index: int) -> Card:
    facts = torch.cuda.get_device_properties(index)
    card = Card(
        index=index, name=facts.name, capability=(facts.major, facts.minor), total_bytes=facts.total_memory
    )
    try:
        ones = torch.ones(64, 64, device=torch.device("cuda", index))
        if (total := float((ones @ ones).sum())) != 64**3:
            return card.replace(error=f"a product of ones gave {total}")
        return card.replace(free_bytes=torch.cuda.mem_get_info(index)[0])
    except RuntimeError as error:
        return card.replace(error=_first_line(error))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")[:300]


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # what torch would warn of is in the findings
    print(examine([int(each) for each in sys.argv[1:]]).model_dump_json())
