"""The settings and tensors of Qwen4's n-gram blocks, which checkpoints call `ple`."""

from collections.abc import Callable

from ortgdn.errors import OrtgdnError
from ortgdn.export.blocks.ngram import NGramWeights
from ortgdn.export.blocks.norm import Norm
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.config import ModelConfig
from ortgdn.jsonfile import Settings


class NGrams:
    def __init__(self, text: Settings, config: ModelConfig) -> None:
        self._text, self._config = text, config
        self.layers = {number - 1 for number in text.integers("ple_layer_ids")}
        """Those that start with a block. The config counts them from 1."""
        if not self.layers <= set(range(config.layers)):
            raise text.invalid("ple_layer_ids", f"layer numbers from 1 to {config.layers}")

    def weights(
        self, checkpoint: Checkpoint, name: str, norm: Callable[[str, int], Norm]
    ) -> NGramWeights:
        text, hidden = self._text, self._config.hidden_size
        width, size = self._config.streams * hidden, text.integer("ple_embed_dim", hidden)
        order = text.integer("ngram_size", 3, most=8)
        taps = text.integer("ple_conv_kernel_size", 4, most=16)
        for key, value in (("ngram_size", order), ("ple_conv_kernel_size", taps)):
            if value == 1:
                raise text.invalid(key, "at least 2")
        heads = (order - 1) * text.integer("heads_per_ngram", 8, most=128)
        if size % heads:
            raise text.invalid("ple_embed_dim", f"a multiple of the {heads} n-gram heads")
        # Not generation_config.json's: its first stop token must not reset the hash.
        if not (ends := text.integers("eos_token_id")) or ends[0] >= 2**24:
            raise text.invalid("eos_token_id", "the token at which n-grams end")

        lookup = f"{name}.ple_embedding"
        table = checkpoint.table(f"{lookup}.ngram_embedding", size // heads)
        sizes = checkpoint.integers(f"{lookup}.ngram_heads_vocab_sizes", heads)
        offsets = checkpoint.integers(f"{lookup}.ngram_heads_offsets", heads)
        if sizes.min() < 1 or offsets.min() < 0 or (sizes > table.rows.rows - offsets).any():
            raise OrtgdnError(
                f"the n-gram heads of {name} do not lie within its table of {table.rows.rows:,} "
                "rows: a part is missing, so download the whole checkpoint"
            )
        return NGramWeights(
            eos=ends[0],
            multipliers=checkpoint.integers(f"{lookup}.layer_multipliers", order),
            vocab_sizes=sizes,
            head_offsets=offsets,
            table=table,
            key=checkpoint.matrix(f"{name}.key_proj.weight", width, size),
            value=checkpoint.matrix(f"{name}.value_proj.weight", hidden, size),
            key_norm=norm(f"{name}.norm_key", width),
            query_norm=norm(f"{name}.norm_query", width),
            conv_norm=norm(f"{name}.norm_conv", width),
            conv=checkpoint.array(f"{name}.conv1d.weight", width, 1, taps),
        )
