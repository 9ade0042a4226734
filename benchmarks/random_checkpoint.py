"""Write random weights in a published geometry, for `ortgdn export` or the GenAI builder."""

import argparse
import json
from pathlib import Path

from ortgdn.bench.geometries import GEOMETRIES, config_of
from ortgdn.export.synthetic import write_random_checkpoint
from ortgdn.tokenizer.files import TOKENIZER_FILE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("geometry", choices=GEOMETRIES)
parser.add_argument("folder", type=Path)
parser.add_argument("--layers", type=int, help="only so many")
args = parser.parse_args()

# The builder takes only the published layout, in which the text model has a vision tower beside it.
geometry = config_of(args.geometry, args.layers)
file = write_random_checkpoint(args.folder, mtp=True, **geometry) / "config.json"
text = json.loads(file.read_bytes())
text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}
text["bos_token_id"] = text["pad_token_id"] = text["eos_token_id"]
config = {
    "architectures": [f"Qwen3_5{'Moe' * ('num_experts' in text)}ForConditionalGeneration"],
    "model_type": text["model_type"].removesuffix("_text"),
    "text_config": text,
    "tie_word_embeddings": text["tie_word_embeddings"],
    "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
}
file.write_text(json.dumps(config, indent=2))

# A prompt still takes one token a byte, but every token gets text, which a server has to stream.
file = args.folder / TOKENIZER_FILE
tokenizer = json.loads(file.read_bytes())
vocabulary = tokenizer["model"]["vocab"]
vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
vocabulary |= {f"w{token}": token for token in range(len(vocabulary), text["vocab_size"])}
file.write_text(json.dumps(tokenizer))
