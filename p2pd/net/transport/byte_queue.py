"""A queue of bytes that does not copy the large ones."""

from collections import deque

# Smaller pieces are copied together, or a peer could make each byte hold on to a whole record.
_KEPT_BYTES = 16 << 10


class ByteQueue:
    """Owns bytes that are written and not yet taken."""

    def __init__(self) -> None:
        self._pieces: deque[memoryview] = deque()
        self._tail = bytearray()
        self.size_bytes = 0

    def add(self, piece: bytes | memoryview) -> None:
        """Nobody may change `piece` afterwards."""
        self.size_bytes += len(piece)
        if len(piece) < _KEPT_BYTES:
            self._tail += piece
        else:
            self._close_tail()
            self._pieces.append(memoryview(piece))

    def take(self, size_bytes: int) -> list[memoryview]:
        """That many from the front, or all."""
        left = min(size_bytes, self.size_bytes)
        self.size_bytes -= left
        taken = []
        while left:
            if not self._pieces:
                self._close_tail()
            piece = self._pieces.popleft()
            if len(piece) > left:
                self._pieces.appendleft(piece[left:])
                piece = piece[:left]
            taken.append(piece)
            left -= len(piece)
        return taken

    def _close_tail(self) -> None:
        if self._tail:
            self._pieces.append(memoryview(self._tail))
            self._tail = bytearray()
