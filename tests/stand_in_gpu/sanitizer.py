"""A stand-in for compute-sanitizer. It really runs its command, and finds nothing."""

import os
import subprocess
import sys

assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
status = subprocess.call(sys.argv[sys.argv.index(sys.executable) :])
print("========= COMPUTE-SANITIZER\n========= ERROR SUMMARY: 0 errors")
sys.exit(status)
