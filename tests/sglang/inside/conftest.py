"""These tests run in SGLang's own environment, with one engine in this process."""

import os
import sys

from tests.sglang.engines import ON_A_CPU

os.environ.update(ON_A_CPU, OMP_NUM_THREADS="1")  # before SGLang is imported
sys.path.append(ON_A_CPU["PYTHONPATH"])
