"""Load a prebuilt FlashAttention from the Hub, through `kernels`. Run as a program, this module only fetches it."""

import logging
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from trainer.system.downloads import one_line

log = logging.getLogger(__name__)

# Each version has its repository, and the revisions of its interface that Tether can call, best first.
BUILDS = {
    "flash_attention_3": ("kernels-community/flash-attn3", (2, 1)),
    "flash_attention_2": ("kernels-community/flash-attn2", (4, 3)),
}
PATIENCE = 5.0  # The Hub has this many seconds to answer.
FETCH = "`python -m trainer.system.hub_kernels`"


class Unavailable(Exception):
    """A build of FlashAttention cannot be had. The message says why, and what to do."""


@cache
def load_build(name: str) -> Any:
    """Import the build for this torch and GPU. The cache is tried first, so a machine asks the Hub only once."""
    from kernels import get_local_kernel, install_kernel

    repository, versions = BUILDS[name]
    for version in versions:
        with suppress(Exception):  # The build is not in the cache, or only in part.
            # Its publisher was checked when it was downloaded.
            path = install_kernel(repository, version=version, local_files_only=True, trust_remote_code=[repository])
            return get_local_kernel(path)
    path = fetch_build(name)
    try:
        return get_local_kernel(path)
    except Exception as error:  # The file may be damaged, or built for another GPU.
        cached = path.parents[3]
        raise Unavailable(
            f"{repository} did not load: {one_line(error)}. Delete {cached} to fetch it afresh, or build it yourself"
        ) from error


def fetch_build(name: str) -> Path:
    """Download the build for this torch, after `kernels` has checked its publisher."""
    from huggingface_hub import constants
    from kernels import install_kernel

    repository, versions = BUILDS[name]
    if constants.HF_HUB_OFFLINE or not _answers(constants.ENDPOINT):
        state = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "the Hub does not answer"
        raise Unavailable(f"the cache has no working {repository} and {state}; run {FETCH} once with a connection")
    log.info("Fetching %s from the Hub", repository)
    errors = []
    for version in versions:
        try:
            return install_kernel(repository, version=version)
        except Exception as error:  # The client's HTTP library has errors of its own.
            errors.append(error)
    if any("Cannot find a build variant" in str(error) for error in errors):
        raise Unavailable(f"{repository} has no build for this torch and CUDA; change torch, or build it yourself")
    # `kernels` wraps the Hub's answer in a failed check of the publisher, with advice that does not apply to our users.
    cause = one_line(errors[0].__cause__ or errors[0]).partition(". Set trust_remote_code")[0]
    raise Unavailable(f"{repository} could not be fetched: {cause}. Check your access, then run {FETCH}")


@cache
def _answers(endpoint: str) -> bool:
    """Say whether the Hub answers in time. A thread asks, since neither `kernels` nor DNS has a time limit."""
    from huggingface_hub import get_session

    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):
            get_session().head(endpoint, timeout=PATIENCE, follow_redirects=False)
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    return answered.is_set()


def main() -> int:
    """Fetch every version. That needs no GPU, only the CUDA build of torch that will later run."""
    failed = False
    for name in BUILDS:
        try:
            print(f"{name}: {fetch_build(name)}")
        except (Unavailable, ImportError) as error:
            remedy = '; run pip install ".[flash-attn-3]" in the clone' * isinstance(error, ImportError)
            print(f"error: {name}: {error}{remedy}", file=sys.stderr)
            failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
