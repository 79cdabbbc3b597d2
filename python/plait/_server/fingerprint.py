"""`system_fingerprint`: a digest of everything, beside the request, on which an answer depends."""

import hashlib
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

from plait import _core
from plait._checkpoint.safetensors import Array
from plait._runtime import Model, chat


def fingerprint_of(model: Model) -> str:
    """It reads all the weights, so copies of a model agree, and an edit to one cannot hide."""
    arrays = [
        array for each in model._tensors.values() for array in (each.stored, each.scales) if array
    ]
    with ThreadPoolExecutor(_core.get_num_threads()) as threads:
        checksums = sorted(
            zip((array.key for array in arrays), threads.map(Array.checksum, arrays), strict=True)
        )
    checkpoint = model._checkpoint
    texts = checkpoint.folder.fetch("tokenizer.json", *chat.FILES)
    is_common = model.info()["has_common_bits"]
    facts = [
        _core.version(),
        model.dtype,
        model._options.quantize,
        model.context,
        None if is_common else [_core.cpu_info()["isa"], model.ranks],
        checkpoint.config,
        checkpoint.generation,
        {name: zlib.crc32(file.read_bytes()) for name, file in texts.items()},
        checksums,
    ]
    return "fp_" + hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]
