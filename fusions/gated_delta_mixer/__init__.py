"""Finding gated delta net layers in any form, and making each one `GatedDeltaMixer` node.

1. `region` finds a layer's borders by structure.
2. `identify` decides, by evaluation and by accounting for every node, what lies between them.
3. `merge` brings the layer's input projections into one product.
"""

from ortgdn.fusions.gated_delta_mixer.fusion import GatedDeltaMixerPass, LayerReport

__all__ = ["GatedDeltaMixerPass", "LayerReport"]
