"""Folders as users have them, and what is in them."""

import hashlib
import os


def contents(folder):
    """Everything under `folder`, for telling whether any of it has changed."""
    return {
        path.relative_to(folder): path.is_dir() or path.read_bytes() for path in folder.rglob("*")
    }


def into_hub_cache(folder, cache, *, shared):
    """Move the files of `folder` to where huggingface_hub keeps them, and return their snapshot.

    With `shared`, each blob is itself a link into the store that all repositories have in common.
    """

    def move(file, target):
        target.parent.mkdir(parents=True, exist_ok=True)
        file.rename(target)
        file.symlink_to(os.path.relpath(target, file.parent))
        return target

    repository = cache / "models--someone--hybrid"
    (repository / "snapshots").mkdir(parents=True)
    snapshot = folder.rename(repository / "snapshots" / ("0" * 40))
    for file in [path for path in snapshot.rglob("*") if path.is_file()]:
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        blob = move(file, repository / "blobs" / digest)
        if shared:
            move(blob, cache / "blobs" / digest[:2] / digest)
    return snapshot
