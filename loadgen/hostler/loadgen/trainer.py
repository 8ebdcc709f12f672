"""The program that loadgen's jobs run: `python -m hostler.loadgen.trainer SECONDS EPOCHS`.

It prints epochs as a training loop does. On emulated GPUs it holds memory and computes. Anywhere else
it only waits, so it loads the scheduler and not the hardware.
"""

import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from hostler.agent.emulator import Card

_MEMORY_USED = 0.8


def main() -> None:
    seconds, epochs = float(sys.argv[1]), int(sys.argv[2])
    cards = Card.visible()
    for card in cards:
        card.allocate(int(_MEMORY_USED * int(os.environ.get("HOSTLER_GPU_MEMORY_MIB") or card.memory_mib)))
    with ThreadPoolExecutor(max(1, len(cards))) as pool:
        for epoch in range(1, epochs + 1):
            print(f"Epoch {epoch}/{epochs}")
            if cards:
                list(pool.map(lambda card: card.compute(seconds / epochs), cards))
            else:
                time.sleep(seconds / epochs)


if __name__ == "__main__":
    main()
