"""A run's checkpoint and saved policy, on TorchRL's checkpoint package."""

import io
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from torchrl.checkpoint import Checkpoint, CheckpointAdapter, CheckpointRotation

from torchrl_suft.experiments.errors import UsageError, format_first_line
from torchrl_suft.experiments.storage.files import write_file_atomically
from torchrl_suft.experiments.storage.run import Run


def load_tensors(path: Path) -> Any:
    """Loads only tensors and plain values, after verifying the checksums that torch ignores."""
    with ZipFile(path) as archive:
        if damaged_name := archive.testzip():
            raise BadZipFile(f"Bad CRC-32 for {damaged_name}")
    return torch.load(path, "cpu", weights_only=True, mmap=True)


class _StateAdapter(CheckpointAdapter):
    """Saves a dict of tensors and plain values. Its ``"frames"`` are streamed, to avoid a copy.

    TorchRL's own adapter can be led to unpickle by the files it finds, and maps files to memory,
    which kills the process when the disk is full.
    """

    adapter_id = "torchrl_suft.tensors"

    def save(self, component: dict[str, Any], path: Path, **options: Any) -> None:
        path.mkdir(parents=True)
        state = dict(component)
        if frames := state.pop("frames", None):
            state["frame_size"] = len(frames[0])
            with (
                ZipFile(path / "frames.zip", "w") as archive,
                archive.open("frames", "w", force_zip64=True) as member,
            ):
                member.writelines(frames)
        with (path / "state.pt").open("wb") as file:
            torch.save(state, file)

    def load(self, component: dict[str, Any], path: Path, **options: Any) -> None:
        component.update(load_tensors(path / "state.pt"), frames=[])
        if "frame_size" in component:
            with ZipFile(path / "frames.zip") as archive, archive.open("frames") as member:
                component["frames"] += iter(partial(member.read, component["frame_size"]), b"")


def _make_checkpoint(state: dict[str, Any]) -> Checkpoint:
    checkpoint = Checkpoint()
    checkpoint.register("run", state, adapter=_StateAdapter())
    return checkpoint


def save_checkpoint(run: Run, state: dict[str, Any]) -> None:
    rotation = CheckpointRotation(run.directory / "checkpoints", keep_last=1)
    rotation.save(_make_checkpoint(state), step=state["step"])


def load_checkpoint(run: Run) -> dict[str, Any] | None:
    directory = run.directory / "checkpoints"
    for temporary_path in directory.glob(".*/"):  # left by a killed process
        shutil.rmtree(temporary_path)
    if not (step := run.get_checkpoint_step()):
        return None
    state: dict[str, Any] = {}
    try:
        _make_checkpoint(state).load(directory / f"checkpoint-{step:012}")
    except Exception as error:  # damage surfaces as any of zipfile's, json's or torch's errors
        raise UsageError(
            f"The checkpoint in {directory} is damaged ({format_first_line(error)}). "
            "Restore it, or delete that directory to train this seed from the start."
        ) from error
    return state


def delete_checkpoints(run: Run) -> None:
    shutil.rmtree(run.directory / "checkpoints", ignore_errors=True)


def save_policy(run: Run, weights: Mapping[str, torch.Tensor]) -> None:
    file = io.BytesIO()
    torch.save(dict(weights), file)
    write_file_atomically(run.directory / "policy.pt", file.getvalue())
