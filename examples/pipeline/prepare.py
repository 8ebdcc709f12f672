"""Each task of the array writes one shard of samples."""

import os
import random

from model import SHARED, sample, save

index = int(os.environ["HOSTLER_ARRAY_INDEX"])
rng = random.Random(index)
save(SHARED / f"shard-{index}.json", [sample(rng) for _ in range(250)])
print(f"shard {index}: 250 samples")
