"""Exact host-to-device staging, and batch decoding of images."""

from jaxguard.staging._decoding import PreparedBatch, decode_batch, prepare_batch
from jaxguard.staging._faults import DeviceFault, DtypeFault, ItemFault
from jaxguard.staging._headers import ImageHeaders, read_headers
from jaxguard.staging._prefetching import Prefetcher, prefetch
from jaxguard.staging._results import DecodedBatch, ImageGroup
from jaxguard.staging._trees import stage

__all__ = [
    "DecodedBatch",
    "DeviceFault",
    "DtypeFault",
    "ImageGroup",
    "ImageHeaders",
    "ItemFault",
    "Prefetcher",
    "PreparedBatch",
    "decode_batch",
    "prefetch",
    "prepare_batch",
    "read_headers",
    "stage",
]
