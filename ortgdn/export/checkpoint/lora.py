"""A PEFT LoRA adapter, merged into each weight as its rows are read."""

import functools
import math
import re
from pathlib import Path

import numpy as np

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.shards import (
    Stored,
    Tensors,
    member,
    read_header,
    refuse_other_formats,
)
from ortgdn.export.matrix import LazyMatrix, computed
from ortgdn.jsonfile import Settings

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_UNMERGED = {
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "layer_replication": "replicated layers",
    "lora_bias": "LoRA biases",
    "monteclora_config": "MonteCLoRA",
    "trainable_token_indices": "trainable tokens",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to start an adapter (PiSSA, OLoRA, LoftQ) change the base weights as well."""
_REMEDY = "merge it with PEFT's merge_and_unload(), and export the result"


def read_adapter_config(folder: Path) -> Settings:
    config = Settings.read(folder / ADAPTER_CONFIG)
    kinds = [kind for key, kind in _UNMERGED.items() if config.values.get(key)]
    if config.text("peft_type", "LORA").upper() != "LORA":
        kinds.append(config.text("peft_type"))
    if (start := config.values.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        kinds.append(f"init_lora_weights={start}")
    if kinds:
        raise OrtgdnError(
            f"{folder} holds an adapter with {kinds[0]:.60}, not plain LoRA: {_REMEDY}"
        )
    return config


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self._config = folder, read_adapter_config(folder)
        if not (folder / ADAPTER_WEIGHTS).exists():
            refuse_other_formats(folder, (file.name for file in folder.glob("adapter_model.*")))
            raise OrtgdnError(
                f"{folder} has an {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}: add the adapter or, "
                "if it is already merged into the weights, remove its config"
            )
        self.tensors = Tensors(read_header(member(folder, ADAPTER_WEIGHTS)), self._config.file)
        self.changed: set[str] = set()
        """The names of the weights that it has merged into or replaced."""

    def replacement(self, name: str) -> str | None:
        """The adapter's name for a tensor that it holds whole, as `modules_to_save` makes it."""
        module, _, leaf = name.rpartition(".")
        names = (name, f"{module}.modules_to_save.{leaf}", f"{module}.base_layer.{leaf}")
        return next(filter(self.tensors.__contains__, names), None)

    def merged(self, name: str, base: LazyMatrix) -> LazyMatrix:
        """`base` with the update of the linear layer or embedding whose weight is `name`."""
        module, use = name.removesuffix(".weight"), self.tensors.use
        if f"{module}.lora_A.weight" in self.tensors:
            scale, rank = self._scale(module, f"{module}.lora_A.weight")
            down = use(f"{module}.lora_A.weight", (rank, base.columns))
            up = use(f"{module}.lora_B.weight", (base.rows, rank))

            def update(rows: Array) -> Array:
                return _product(up.table()[rows], down.table())

        elif f"{module}.lora_embedding_A" in self.tensors:
            scale, rank = self._scale(module, f"{module}.lora_embedding_A")
            down = use(f"{module}.lora_embedding_A", (rank, base.rows))
            up = use(f"{module}.lora_embedding_B", (base.columns, rank))

            def update(rows: Array) -> Array:
                return _product(down.table()[:, rows].T, up.table().T)

        else:
            return base
        self.changed.add(name)
        total = computed(base.rows, base.columns, lambda i: base.read(i, "f") + scale * update(i))
        lengths = f"{module}.lora_magnitude_vector"
        if lengths in self.tensors and f"{module}.lora_A.weight" in self.tensors:
            return _with_row_lengths(total, use(lengths, (base.rows,)))
        return total

    def merged_experts(self, name: str, base: LazyMatrix, count: int) -> LazyMatrix:
        """`base`, the rows of `count` experts, with the update that `target_parameters` trains.

        PEFT names an update after its parameter's module, so the shapes tell whose it is.
        """
        height, module = base.rows // count, name.rpartition(".")[0]
        for stem in (module, f"{module}.base_layer"):
            names = f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"
            if all(map(self.tensors.__contains__, names)):
                down, up = (self.tensors[name] for name in names)
                if (down.shape[1:], up.shape[:1]) == ((base.columns,), (height,)):
                    break
        else:
            return base
        scale, rank = self._scale(name, names[0], count)
        self.tensors.use(names[0], (count * rank, base.columns))
        self.tensors.use(names[1], (height, count * rank))
        self.changed.add(name)

        def total(rows: Array) -> Array:
            weights = base.read(rows, np.float32).copy()
            for expert in np.unique(rows // height):
                own = rows // height == expert
                left = up.table()[rows[own] % height, expert::count]
                weights[own] += scale * _product(left, down.table()[expert * rank :][:rank])
            return weights

        return computed(base.rows, base.columns, total)

    def refuse_unread(self) -> None:
        if self.tensors.unread:
            name = self.tensors[min(self.tensors.unread)].name
            raise OrtgdnError(
                f"ortgdn cannot merge the adapter's {name} into this model: {_REMEDY}"
            )

    def _scale(self, target: str, down: str, count: int = 1) -> tuple[float, int]:
        """The factor of one update, and its rank."""
        # Patterns are matched against the whole name, as the model that was trained spelt it.
        saved = self.tensors[down].name.removeprefix("base_model.model.")
        key = saved.removesuffix(down) + target
        if self._is_target_parameter(f"{key}.weight"):
            key += ".weight"
        setting = functools.partial(self._setting, key)
        alpha, rank = setting("alpha_pattern", "lora_alpha"), int(setting("rank_pattern", "r"))
        if self.tensors[down].shape[:1] != (count * rank,):
            raise self.tensors.mismatch(f"gives {target} rank {rank}, which does not fit {saved}")
        return alpha / (math.sqrt(rank) if self._config.flag("use_rslora", False) else rank), rank

    def _is_target_parameter(self, name: str) -> bool:
        """PEFT then knows the update by the parameter's name, and not by its module's."""
        targets = self._config.values.get("target_parameters", [])
        if not isinstance(targets, list):
            raise self._config.invalid("target_parameters", "a list of names")
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def _setting(self, target: str, exceptions: str, key: str) -> float:
        patterns = self._config.section(exceptions)
        for pattern in patterns.values:
            try:
                if re.match(rf"(.*\.)?({pattern})$", target):
                    return patterns.number(pattern)
            except re.error as error:
                raise self._config.invalid(exceptions, "keyed by regular expressions") from error
        return self._config.number(key)


def _product(left: Array, right: Array) -> Array:
    product: Array = left.astype(np.float32) @ right.astype(np.float32)
    return product


def _with_row_lengths(matrix: LazyMatrix, lengths: Stored) -> LazyMatrix:
    """DoRA learns each row's length apart from its direction."""

    def rescaled(rows: Array) -> Array:
        weights = matrix.read(rows, np.float32)
        factors = lengths.table()[0, rows].astype(np.float32) / np.linalg.norm(weights, axis=1)
        result: Array = weights * factors[:, None]
        return result

    return computed(matrix.rows, matrix.columns, rescaled)
