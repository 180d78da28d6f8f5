"""What must be settled before TorchRL loads. Importing this module does it."""

import atexit
import os
import shutil
import sys
import tempfile

# torch makes this folder when its compiler is imported, and TensorDict imports that.
if cache := os.environ.get("TORCHINDUCTOR_CACHE_DIR"):
    try:
        os.makedirs(cache, exist_ok=True)
    except OSError as error:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = temporary = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, temporary, ignore_errors=True)
        print(
            f"The compile cache TORCHINDUCTOR_CACHE_DIR={cache} cannot be created "
            f"({error.strerror}), so this run uses a temporary one.",
            file=sys.stderr,
        )
