"""What each process of test_ranks.py runs: `on_ranks.py FOLDER SCENARIO...`."""

import gc
import os
import sys
import time
import traceback
import warnings

import pytest
import torch
from distributed import data, other_trainers, saving, sharding, training
from distributed.ranks import RANK, SIZE
from internals import FEWEST_SHARDED
from support import seed

if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.filterwarnings("error", "The memory report lacks")
    if os.environ.get("PRETEND_GPU"):
        from conftest import pretend

        pretend(pytest.MonkeyPatch())
    pytest.MonkeyPatch().setattr(FEWEST_SHARDED, {"cpu": 128, "cuda": 128})  # These models are tiny.
    scenarios, failed = vars(data) | vars(other_trainers) | vars(saving) | vars(sharding) | vars(training), False
    for scenario in sys.argv[2:]:
        seed(0)
        gc.collect()
        gc.freeze()  # Collections inside the scenario need not walk every imported module again.
        start = time.perf_counter()
        try:
            scenarios[scenario]()
            sys.stdout.write(f"{time.perf_counter() - start:.1f} s: rank {RANK} of {SIZE} passed {scenario}\n")
        except (Exception, pytest.fail.Exception):
            failed = True
            sys.stdout.write(f"rank {RANK} failed {scenario}\n{traceback.format_exc()}")
        sys.stdout.flush()
    sys.exit(failed)
