"""Short content digests, for change detection. They are not cryptographic."""

import json
import os
from typing import Any

import xxhash

READ_BLOCK_BYTES = 1 << 20


def hash_bytes(data: Any) -> str:
    return xxhash.xxh3_128_hexdigest(data)[:20]


def hash_values(*values: Any) -> str:
    """Return the digest of JSON-serializable `values`."""
    return hash_bytes(json.dumps(values, sort_keys=True).encode())


def hash_files(*paths: str | os.PathLike[str]) -> str:
    """Return the digest of the concatenated contents of `paths`."""
    hasher = xxhash.xxh3_64()
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            while block := file.read(READ_BLOCK_BYTES):
                hasher.update(block)
    return hasher.hexdigest()
