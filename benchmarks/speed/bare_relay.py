"""A member that relays and holds nothing, so that every chunk crosses it. A daemon would serve its own."""

import sys
from pathlib import Path

import trio

from p2pd.core.home import Home
from p2pd.net.network import Network
from p2pd.store.store import Store


class Deaf:
    def __getattr__(self, name: str) -> object:
        return lambda *_: None


async def main(home: Home) -> None:
    with Store(home) as store:
        await Network(home.node_key(), home.identity(), home.settings(), store).run(Deaf())


if __name__ == "__main__":
    trio.run(main, Home(Path(sys.argv[1])))
